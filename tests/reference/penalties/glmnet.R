# Writes rows.csv and glmnet.json. Run in this folder: Rscript glmnet.R
library(glmnet)
set.seed(1)
n <- 40
x <- round((matrix(rnorm(n * 60), n) + 0.6 * rnorm(n)) %*% diag(rep(c(1, 10, 0.2), 20)), 2)
colnames(x) <- paste0("v", 1:60)
g <- sample(c("a", "b", "c", "d", "e"), n, replace = TRUE)
w <- round(runif(n, 0.5, 3), 1)
y <- round(drop(x[, 1:4] %*% c(2, -0.3, 5, 1)) + 3 * (g == "b") - 2 * (g == "d") + rnorm(n), 2)
write.csv(data.frame(x, g, w, y), "rows.csv", row.names = FALSE, quote = FALSE)

levels <- outer(g, sort(unique(g)), "==") * 1
designs <- list(tall = x[, 1:8], wide = x, category = cbind(x[, 1:4], levels))
cases <- expand.grid(
  design = names(designs), ridge = c(0, 4), weighted = c(FALSE, TRUE),
  standardize = c(TRUE, FALSE), stringsAsFactors = FALSE
)
lasso <- 15
lines <- apply(cases, 1, function(case) {
  weighted <- as.logical(trimws(case[["weighted"]]))
  standardize <- as.logical(trimws(case[["standardize"]]))
  ridge <- as.numeric(case[["ridge"]])
  weights <- if (weighted) w else rep(1, n)
  # glmnet halves the mean square, and divides its ridge penalty by the SD of y.
  total <- sum(weights)
  sd_y <- sqrt(weighted.mean((y - weighted.mean(y, weights))^2, weights))
  l1 <- lasso / (2 * total)
  l2 <- ridge * sd_y / total
  fit <- glmnet(
    designs[[case[["design"]]]], y, weights = weights, alpha = l1 / (l1 + l2), lambda = l1 + l2,
    standardize = standardize, control = list(thresh = 1e-24, maxit = 1e8)
  )
  sprintf(
    '{"design": "%s", "lasso": %g, "ridge": %g, "weighted": %s, "standardize": %s, "theta": [%s]}',
    case[["design"]], lasso, ridge, tolower(weighted), tolower(standardize),
    paste(sprintf("%.12g", as.numeric(coef(fit))), collapse = ", ")
  )
})
writeLines(c("[", paste(lines, collapse = ",\n"), "]"), "glmnet.json")
