// y ~ x + (1 | group), ordinal: flat priors but for the sd.
data {
  int<lower=1> rows, groups, levels;
  matrix[rows, 1] x;
  array[rows] int<lower=1, upper=groups> group;
  array[rows] int<lower=1, upper=levels> y;
}
parameters {
  ordered[levels - 1] thresholds;
  vector[1] slopes;
  real<lower=0> spread;
  vector[groups] unit_effects;
}
model {
  vector[groups] effects = spread * unit_effects;
  spread ~ normal(0, 10);
  unit_effects ~ std_normal();
  y ~ ordered_logistic(x * slopes + effects[group], thresholds);
}
