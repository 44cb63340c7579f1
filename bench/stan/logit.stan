// y ~ x1 + x2 + x3 + (1 | group), binomial: flat priors but for the sd.
data {
  int<lower=1> rows, groups;
  matrix[rows, 3] x;
  array[rows] int<lower=1, upper=groups> group;
  array[rows] int<lower=0, upper=1> y;
}
parameters {
  real intercept;
  vector[3] slopes;
  real<lower=0> spread;
  vector[groups] unit_effects;
}
model {
  vector[groups] effects = intercept + spread * unit_effects;
  spread ~ normal(0, 10);
  unit_effects ~ std_normal();
  y ~ bernoulli_logit_glm(x, effects[group], slopes);
}
