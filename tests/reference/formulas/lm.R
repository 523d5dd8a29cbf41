# Fits each line of a file of formulas with lm, on one invented frame:
#   Rscript lm.R ordinary.txt > ordinary.json
#   python generate.py > random.txt; Rscript lm.R random.txt brief > random.json
# `brief` keeps the first 8 fitted values only. A formula that R refuses has no results.
library(splines)
set.seed(11)
n <- 80
d <- data.frame(
  x = round(rnorm(n), 2), z = round(rnorm(n), 2), w = round(runif(n, 1, 9), 2),
  g = sample(c("a", "b", "c"), n, TRUE), h = sample(c("p", "q"), n, TRUE), k = sample(4, n, TRUE)
)
d$tied <- pmax(0, round(8 * d$z + 3))
d$xm <- replace(d$z, 1:12, NA)
d$gm <- replace(d$g, 5:20, NA)
d$y <- round(2 + d$x + 2 * (d$g == "b") + d$k + rnorm(n), 2)

arguments <- commandArgs(TRUE)
kept <- if (length(arguments) > 1) 1:8 else 1:n
one <- jsonlite::unbox
results <- lapply(readLines(arguments[1]), function(text) {
  fit <- try(suppressWarnings(lm(as.formula(text), d, na.action = na.exclude)), silent = TRUE)
  if (inherits(fit, "try-error")) return(list(formula = one(text)))
  list(
    formula = one(text), rows = one(nobs(fit)), rank = one(fit$rank), ssr = one(deviance(fit)),
    theta = unname(coef(fit)), fitted = unname(fitted(fit))[kept]
  )
})
json <- function(x) jsonlite::toJSON(x, dataframe = "columns", digits = I(10), na = "null")
cat('{"data":', json(d), ',"results":[\n', paste(sapply(results, json), collapse = ",\n"), "]}\n", sep = "")
