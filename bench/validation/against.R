# The R side of differential.py and designs.py: Rscript against.R FOLDER
# Each FOLDER/*.case holds a call and its data. The answer goes beside it, as *.json.
suppressMessages(for (p in c("jsonlite", "MASS", "survival", "nnet", "pscl", "ordinal", "lme4", "glmmTMB"))
  library(p, character.only = TRUE))

estimates <- function(fit) {
  if (inherits(fit, "glmmTMB")) return(unlist(fixef(fit)[c("cond", "zi")]))
  if (inherits(fit, "merMod")) return(fixef(fit))
  if (inherits(fit, "multinom")) return(c(t(coef(fit))))
  coef(fit)
}

errors <- function(fit, coef) {
  se <- sqrt(diag(as.matrix(if (inherits(fit, "glmmTMB")) vcov(fit, full = TRUE) else vcov(fit))))
  se[seq_along(coef)]
}

answer <- function(case) {
  notes <- character()
  withCallingHandlers(tryCatch({
    d <- as.data.frame(case$data)
    fit <- eval(str2lang(case$call))
    coef <- estimates(fit)
    # glmmTMB hides the value when its Hessian is not positive, as on a boundary.
    loglik <- if (inherits(fit, "glmmTMB")) -fit$fit$objective else as.numeric(logLik(fit))
    se <- tryCatch(errors(fit, coef), error = function(e) coef * NA)
    list(loglik = loglik, coef = I(unname(coef)), se = I(unname(se)), notes = I(unique(notes)))
  }, error = function(e) list(error = conditionMessage(e))),
  warning = function(w) { notes <<- c(notes, conditionMessage(w)); invokeRestart("muffleWarning") },
  message = function(m) invokeRestart("muffleMessage"))
}

for (path in list.files(commandArgs(TRUE)[1], "case$", full.names = TRUE)) {
  write_json(answer(fromJSON(path)), sub("case$", "json", path), auto_unbox = TRUE, digits = NA, na = "null")
  file.remove(path)
}
