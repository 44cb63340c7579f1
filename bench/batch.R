# The R side of batch.py: Rscript batch.R BENCH_FOLDER CONTEST CSV
arguments <- commandArgs(trailingOnly = TRUE)
source(file.path(arguments[1], "harness.R"))
set.seed(1)

if (arguments[2] == "bootstrap") {
  need("car")
  counts <- read.csv(arguments[3])
  fit <- glm(y ~ x1 + x2 + x3, poisson, counts)
  report(function() sd(Boot(fit, R = 999)$t[, 2]), "car")
} else {
  p_value <- function() {
    x <- runif(30, 0, 30)
    y <- rpois(30, exp(0.5 + 0.05 * x))
    coef(summary(glm(y ~ x, family = poisson)))[2, 4]
  }
  report(function() mean(replicate(10000, p_value()) < 0.05), "stats")
}
