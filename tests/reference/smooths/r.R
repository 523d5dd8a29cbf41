# Called by cases.py, with the folder of its rows and the file to write.
library(mgcv)
library(lmerTest)
paths <- commandArgs(TRUE)

rows <- read.csv(file.path(paths[1], "curves.csv"), stringsAsFactors = TRUE)
curves <- lapply(split(rows, rows$name), function(all) {
  each <- sapply(split(all, all$seed), function(d) {
    fit <- gam(as.formula(paste("y ~", d$formula[1])), data = d, method = "REML",
               knots = if (d$name[1] == "cycle") list(x = c(0, 1)))
    found <- predict(fit, se.fit = TRUE)
    c(distance = mean((found$fit - d$truth)^2), se = mean(found$se.fit^2))
  })
  as.list(sqrt(rowMeans(each)))
})

d <- read.csv(file.path(paths[1], "groups.csv"))
for (name in c("g", "h", "many", "idle")) d[[name]] <- factor(d[[name]])
exact <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))
mixed <- function(formula, weights = rep(1, nrow(d))) {
  d$w <- weights
  fit <- lmer(formula, d, weights = w, control = exact)
  list(theta = unname(fixef(fit)), bse = unname(sqrt(diag(as.matrix(vcov(fit))))),
       df = unname(coef(summary(fit))[, "df"]), sigma = sigma(fit),
       fitted = unname(fitted(fit))[1:60], effects = ranef(fit)$g[[1]])
}
lmers <- list(
  one = mixed(y ~ x + (1 | g)),
  weighted = mixed(y ~ x + (1 | g), d$w),
  crossed = mixed(y ~ x + (1 | g) + (1 | h) + (1 | many)),
  slopes = mixed(y ~ x + (1 | g) + (0 + x | g)),
  boundary = mixed(y ~ x + (1 | g) + (1 | idle))
)

fit <- gam(y ~ x + s(g, bs = "re"), data = d, method = "REML")
bayesian <- list(edf = sum(fit$edf), bse = unname(sqrt(diag(vcov(fit)))),
                 robust = unname(sqrt(diag(vcov(fit, sandwich = TRUE)))))

found <- list(curves = curves, lmer = lmers, gam = bayesian)
writeLines(jsonlite::toJSON(found, auto_unbox = TRUE, digits = I(9)), paths[2])
