# Called by gams.py, with the folder of its rows and the file to write.
library(mgcv)
paths <- commandArgs(TRUE)
file_of <- function(...) file.path(paths[1], paste0(...))
new <- read.csv(file_of("new.csv"))

own_splines <- function(d, family) {
  fit <- gam(y ~ d + s(x, k = 20) + s(z, k = 20), family, d, method = "REML")
  found <- predict(fit, new, se.fit = TRUE)
  list(theta = coef(fit)[["d"]], bse = summary(fit)$se[["d"]], edf = summary(fit)$edf,
       p = summary(fit)$s.pv, link = as.vector(found$fit), se = as.vector(found$se.fit))
}

our_splines <- function(d, family, case) {
  d <- as.list(d)
  penalties <- list()
  for (name in c("x", "z")) {
    columns <- as.matrix(read.table(file_of(case, "_", name, "_columns")))
    root <- as.matrix(read.table(file_of(case, "_", name, "_penalty")))
    centred <- qr.Q(qr(colSums(columns)), complete = TRUE)[, -1]
    d[[name]] <- columns %*% centred
    penalties[[name]] <- list(crossprod(root %*% centred))
  }
  fit <- gam(y ~ d + x + z, family, d, method = "REML", paraPen = penalties,
             control = list(epsilon = 1e-10, newton = list(conv.tol = 1e-10)))
  tests <- sapply(list(3:21, 22:40), function(own) {
    test <- mgcv:::testStat(coef(fit)[own], fit$R[, own], fit$Vp[own, own], sum(fit$edf1[own]),
                            res.df = if (fit$scale.estimated) fit$df.residual else -1)
    c(edf = sum(fit$edf[own]), df = test$rank, p = test$pval)
  })
  list(theta = coef(fit)[["d"]], bse = sqrt(fit$Vp[2, 2]), fitted = unname(fitted(fit))[1:20],
       edf = tests["edf", ], df = tests["df", ], p = tests["p", ])
}

found <- list(mgcv = as.character(packageVersion("mgcv")))
for (seed in 0:2) {
  for (family in c("gaussian", "binomial", "poisson", "quasipoisson")) {
    case <- paste0(family, "_", seed)
    d <- read.csv(file_of(case, ".csv"))
    found[[case]] <- list(own = own_splines(d, family), ours = our_splines(d, family, case))
  }
  fit <- gam(y ~ s(x, bs = "cc", k = 20), data = read.csv(file_of("cycle_", seed, ".csv")),
             method = "REML", knots = list(x = c(0, 1)))
  found[[paste0("cycle_", seed)]] <- list(edf = summary(fit)$edf, p = summary(fit)$s.pv)
}
writeLines(jsonlite::toJSON(found, auto_unbox = TRUE, digits = I(9)), paths[2])
