# The R side of harness.py: an entrant sources this, then calls need() and report().
threads <- as.integer(Sys.getenv("BENCH_NUM_THREADS", "1"))

# Attach a package, or leave with the status that has the entrant skipped.
need <- function(package) {
  if (!suppressMessages(suppressWarnings(require(package, character.only = TRUE)))) quit(status = 77)
}

clock <- function() if (threads == 1) sum(proc.time()[1:2]) else proc.time()[[3]]

peak_bytes <- function() {
  1024 * as.numeric(gsub("\\D", "", grep("^VmHWM", readLines("/proc/self/status"), value = TRUE)))
}

# The best of three rounds of at least 0.2 s.
seconds_per_call <- function(run) {
  min(replicate(3, {
    calls <- 0; start <- clock()
    while ((spent <- clock() - start) < 0.2) { run(); calls <- calls + 1 }
    spent / calls
  }))
}

# Measure run(), which returns the number to compare, and print the result for launch().
report <- function(run, package) {
  gc()
  before <- tryCatch({ cat("5", file = "/proc/self/clear_refs"); peak_bytes() }, condition = function(e) NA)
  start <- clock()
  answer <- suppressWarnings(run())
  seconds <- clock() - start
  added <- if (is.na(before)) "null" else sprintf("%.0f", peak_bytes() - before)
  if (!is.finite(answer)) stop("the estimate is ", answer)
  if (seconds < 3) seconds <- suppressWarnings(seconds_per_call(run))
  cat(sprintf('\n{"seconds": %.9g, "answer": %.12g, "added_bytes": %s, "version": "%s (R %s)"}\n',
              seconds, answer, added, packageVersion(package), getRversion()))
}
