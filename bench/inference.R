# The R side of inference.py: Rscript inference.R TASK CSV FORMULA
here <- dirname(sub("--file=", "", grep("^--file=", commandArgs(), value = TRUE)))
source(file.path(here, "harness.R"))
args <- commandArgs(TRUE)
package <- switch(args[1], margins = , means = , contrasts = "marginaleffects", cluster = , "cluster-fit" = "sandwich", "stats")
need(package)
d <- read.csv(args[2])
f <- as.formula(args[3])
fit <- glm(f, binomial, d)

report(switch(args[1],
  confint = function() suppressMessages(confint(fit))["x1", 1],
  margins = function() { m <- avg_slopes(fit); m$std.error[m$term == "x1"] },
  means = function() avg_predictions(fit, variables = list(x1 = -1:1))$std.error[1],
  contrasts = function()
    avg_predictions(fit, variables = list(x1 = -1:1), hypothesis = ~pairwise)$std.error[1],
  cluster = function() sqrt(vcovCL(fit, cluster = d$id)["x1", "x1"]),
  "cluster-fit" = function() sqrt(vcovCL(glm(f, binomial, d), cluster = d$id)["x1", "x1"]),
  drop1 = function() drop1(fit, test = "LRT")["x1", "LRT"]), package)
