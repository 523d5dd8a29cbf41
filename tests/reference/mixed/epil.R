# Run from this folder with Rscript. It writes MASS's counts of seizures (Thall and Vail, 1990) as
# epil.csv, and glmer.nb's fit of them as epil.json.
library(lme4)

write.csv(MASS::epil[c("y", "trt", "base", "age", "V4", "subject")], "epil.csv",
          row.names = FALSE, quote = FALSE)
formula <- "y ~ log(base) * trt + log(age) + V4 + (1 | subject)"
fit <- glmer.nb(as.formula(formula), read.csv("epil.csv"), control = glmerControl("bobyqa"))
found <- list(
  lme4 = as.character(packageVersion("lme4")), formula = formula, theta = unname(fixef(fit)),
  bse = unname(sqrt(diag(as.matrix(vcov(fit))))), std_dev = unname(getME(fit, "theta")),
  alpha = 1 / getME(fit, "glmer.nb.theta"), llf = as.numeric(logLik(fit)), aic = AIC(fit)
)
writeLines(jsonlite::toJSON(found, digits = 10, auto_unbox = TRUE), "epil.json")
