# Time one R entrant: Rscript entrants.R PACKAGE MODEL PANEL.csv TERMS NODES FORMULA FAMILY
# Each run fits the model with standard errors and gives the first slope. A column w holds weights.
source(file.path(dirname(gsub("~+~", " ", fixed = TRUE,
  sub("--file=", "", grep("^--file=", commandArgs(), value = TRUE)))), "harness.R"))
args <- commandArgs(TRUE)
entrant <- args[1]; model <- args[2]; nodes <- as.integer(args[5])
key <- strsplit(args[4], " ")[[1]][1]
need(entrant)

read <- if (requireNamespace("data.table", quietly = TRUE)) data.table::fread else read.csv
d <- as.data.frame(read(args[3], stringsAsFactors = TRUE))
factors <- intersect(names(d), c("grade", if (grepl("(1", args[6], fixed = TRUE)) c("id", "item", "region")))
d[factors] <- lapply(d[factors], factor)

# fixest writes "+ fe(a) + fe(b)" as "| a + b".
f <- as.formula(gsub("fe\\((\\w+)\\)", "\\1", sub("+ fe(", "| fe(", args[6], fixed = TRUE)))
family <- switch(args[7], gaussian = gaussian(), poisson = poisson(),
  negbin = if (entrant == "glmmTMB") nbinom2(), binomial(if (model == "probit") "probit" else "logit"))
w <- d[["w"]]

call <- switch(entrant,
  stats = if (model == "ols") quote(lm(f, d)) else quote(glm(f, family, d)),
  MASS = quote(glm.nb(f, d)),
  fixest = switch(model,
    ols = quote(feols(f, d, vcov = "iid", nthreads = threads, notes = FALSE)),
    negbin = quote(fenegbin(f, d, vcov = "iid", nthreads = threads, notes = FALSE)),
    quote(feglm(f, d, family, vcov = "iid", nthreads = threads, notes = FALSE))),
  survival = quote(clogit(f, d)),
  nnet = quote(multinom(f, d, Hess = TRUE, trace = FALSE, MaxNWts = 1e5)),
  pscl = quote(zeroinfl(f, d, dist = "negbin")),
  ordinal = if (model == "ordinal") quote(clm(f, data = d)) else quote(clmm(f, data = d, nAGQ = nodes)),
  lme4 = if (args[7] == "gaussian") quote(lmer(f, d, REML = FALSE)) else quote(glmer(f, d, family, nAGQ = nodes)),
  glmmTMB = quote(glmmTMB(f, d, family, control = glmmTMBControl(parallel = threads))))
if (!is.null(w)) call$weights <- quote(w)

slope <- switch(entrant,
  stats = , MASS = function(fit) coef(summary(fit))[key, 1],
  nnet = function(fit) coef(fit)[1, key],
  pscl = function(fit) coef(fit)[paste0("count_", key)],
  lme4 = function(fit) fixef(fit)[key],
  glmmTMB = function(fit) fixef(fit)$cond[key],
  function(fit) coef(fit)[key])

report(function() slope(eval(call, globalenv())), entrant)
