# lmerTest's answers to the designs that linear_mixed.py wrote.
suppressMessages(library(lmerTest))
files <- commandArgs(TRUE)

answer <- function(case) {
  d <- as.data.frame(case$data)
  fit <- suppressWarnings(suppressMessages(
    lmer(as.formula(case$formula, environment()), d, weights = w, REML = case$reml)
  ))
  table <- coef(summary(fit))
  list(
    source = paste("lme4", packageVersion("lme4"), "and lmerTest", packageVersion("lmerTest")),
    loglik = as.numeric(logLik(fit)),
    singular = isSingular(fit),
    coef = unname(table[, "Estimate"]),
    se = unname(table[, "Std. Error"]),
    df = unname(table[, "df"]),
    joint_df = contest(fit, diag(3)[2:3, ])$DenDF
  )
}

cases <- jsonlite::fromJSON(files[1], simplifyDataFrame = FALSE)
jsonlite::write_json(lapply(cases, answer), files[2], digits = 10, auto_unbox = TRUE)
