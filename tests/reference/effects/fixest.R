# Writes fixest.json: `python studies.py FOLDER && Rscript fixest.R FOLDER`. Made with fixest 0.14.2.
library(fixest)
setFixest_notes(FALSE)
folder <- commandArgs(TRUE)[1]

# `options` are lsqformula's; fixest's own arguments are worked out from them.
case <- function(data, formula, ...) {
  options <- list(...)
  rows <- read.csv(file.path(folder, paste0(data, ".csv")), na.strings = c("", "NA"))
  vcov <- "iid"
  if (!is.null(options$cluster)) vcov <- reformulate(options$cluster)
  if (!is.null(options$cov_type)) vcov <- switch(options$cov_type,
    HC0 = "hetero", HC1 = "hetero", HC2 = "hc2", HC3 = "hc3",
    DK = as.formula(sprintf("DK(%d) ~ %s", c(options$maxlags, 1)[1], options$time)),
    HAC = as.formula(sprintf("NW(%d) ~ %s + %s", options$maxlags, options$panel, options$time))
  )
  under <- function(vcov) feols(
    as.formula(formula), rows, vcov = vcov, ssc = ssc(K.adj = !identical(options$cov_type, "HC0")),
    weights = if (is.null(options$weights)) rep(1, nrow(rows)) else rows[[options$weights]],
    fixef.tol = 1e-11, fixef.iter = 100000
  )
  fit <- under(vcov)
  found <- list(
    data = data, formula = formula, options = options, names = I(names(coef(fit))),
    theta = I(unname(coef(fit))), se = I(as.numeric(se(fit))), p = I(as.numeric(pvalue(fit))),
    nobs = nobs(fit), df_resid = fit$nobs - fit$nparams, df_t = degrees_freedom(fit, "t"),
    r2 = unname(r2(fit, "r2")), ar2 = unname(r2(fit, "ar2")), within = unname(r2(fit, "wr2")),
    ssr = fit$ssr
  )
  if (data == "fatalities" && !is.null(fit$fixef_vars) && !length(options))
    found$effects <- lapply(fixef(fit, fixef.tol = 1e-11), as.list)
  if (isTRUE(fit$is_iv)) {
    plain <- under("iid")
    found$first <- lapply(names(fit$iv_first_stage), function(name) {
      stage <- summary(fit$iv_first_stage[[name]], vcov = vcov)
      list(
        name = name, names = I(names(coef(stage))), theta = I(unname(coef(stage))),
        se = I(as.numeric(se(stage))), f = fitstat(plain, "ivf1")[[paste0("ivf1::", name)]]$stat,
        wald = fitstat(stage, "ivwald1")[[1]]$stat
      )
    })
    found$sargan <- fit$iv_sargan
    found$wu_hausman <- fit$iv_wh
  }
  found
}

twoway <- "rate ~ beertax + unemp | state + year"
demand <- "log(packs) ~ log(rincome) | log(rprice) ~ salestax + cigtax"
panel_demand <- "log(packs) ~ log(rincome) | state + year | log(rprice) ~ salestax + cigtax"
careers <- "y ~ x + d | worker + firm + year"
cases <- list(
  case("fatalities", "rate ~ beertax | state"),
  case("fatalities", "rate ~ beertax | state", cluster = "state"),
  case("fatalities", "rate ~ beertax | state", cluster = "year"),
  case("fatalities", "rate ~ beertax | state", cov_type = "HC3"),
  case("fatalities", "rate ~ beertax | state + year", cluster = "state"),
  case("fatalities", "rate ~ beertax | year + state"),
  case("fatalities", twoway),
  case("fatalities", twoway, cov_type = "HC0"),
  case("fatalities", twoway, cov_type = "HC1"),
  case("fatalities", twoway, cov_type = "HC2"),
  case("fatalities", twoway, cov_type = "HC3", weights = "pop"),
  case("fatalities", twoway, cluster = "zone"),
  case("fatalities", twoway, cluster = "state^era"),
  case("fatalities", twoway, cluster = c("state", "year")),
  case("fatalities", twoway, cluster = c("zone", "era^southern"), weights = "pop"),
  case("fatalities", twoway, cov_type = "DK", time = "year", panel = "state"),
  case("fatalities", twoway, cov_type = "DK", time = "year", panel = "state", maxlags = 3),
  case("fatalities", twoway, cov_type = "HAC", time = "year", panel = "state", maxlags = 2),
  case("fatalities", "rate ~ beertax + unemp", cov_type = "DK", time = "year", panel = "state"),
  case("fatalities", "rate ~ beertax + unemp", cluster = "zone^era"),
  case("fatalities", "rate ~ beertax + jail + southern | state + zone^year", cluster = "state"),
  case("fatalities", "rate ~ beertax | state + zone + year", cluster = "zone"),
  case("fatalities", "rate ~ i(year, southern, ref=1984) | state + year", cluster = "state"),
  case("fatalities", "rate ~ i(year, southern, ref=1984) | state + year", cluster = c("state", "year")),
  case("fatalities", "rate ~ i(year, ref=c(1982, 1985)) + i(era, beertax) | state"),
  case("fatalities", "rate ~ i(year) + unemp"),
  case("wages", "log(wage) ~ I(experience^2) + weeks + union | id + year^industry", cluster = "id"),
  case("prestige", "prestige ~ education + log(income) | type", cov_type = "HC1"),
  case("workers", careers),
  case("workers", careers, cluster = "firm"),
  case("workers", careers, cluster = "town", weights = "w"),
  case("workers", careers, cluster = c("worker", "firm")),
  case("workers", "y ~ x + d | firm + worker", cov_type = "HC1", weights = "w"),
  case("workers", "y ~ x | worker + firm + year | d ~ z", cluster = "firm", weights = "w"),
  case("cigarettes", demand),
  case("cigarettes", demand, cov_type = "HC1"),
  case("cigarettes", demand, cluster = "state", weights = "population"),
  case("cigarettes", panel_demand),
  case("cigarettes", panel_demand, cluster = "state"),
  case("cigarettes", "log(packs) ~ 1 | log(rprice) ~ salestax", cov_type = "HC0"),
  case("cigarettes", "log(packs) ~ 0 + log(rincome) | log(rprice) ~ salestax"),
  case("cigarettes", "log(packs) ~ 1 | year | log(rprice) ~ salestax", cov_type = "HC1"),
  case("college", "wage ~ urban + gender | education + score ~ distance + ethnicity + tuition", cov_type = "HC1"),
  case("fatalities", "rate ~ unemp | state | beertax ~ spirits + dry", cluster = c("state", "year")),
  case("fatalities", "rate ~ unemp | state | beertax ~ spirits + dry", cov_type = "DK", time = "year", panel = "state", maxlags = 2),
  case("fatalities", "rate ~ unemp | beertax ~ spirits + dry", cov_type = "HAC", time = "year", panel = "state", maxlags = 2)
)
lines <- sapply(cases, jsonlite::toJSON, auto_unbox = TRUE, digits = NA, na = "null")
writeLines(c("[", paste(lines, collapse = ",\n"), "]"), "fixest.json")
