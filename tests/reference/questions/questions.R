# Writes questions.json: what emmeans and car answer on public data sets.
# Run from this folder: Rscript questions.R
suppressMessages({library(emmeans); library(car); library(sandwich); library(lmtest); library(jsonlite)})
answers <- list()
keep <- function(name, x) answers[[name]] <<- unname(as.matrix(x))
# The columns estimate, std_err, t, p, lower and upper.
six <- function(x, ...) {
  s <- summary(x, infer = TRUE, ...)
  at <- which(names(s) == "SE")
  cbind(s[[at - 1]], s$SE, s$t.ratio, s$p.value, s$lower.CL, s$upper.CL)
}

teeth <- lm(len ~ supp * factor(dose), ToothGrowth)
keep("teeth means", six(emmeans(teeth, "supp")))
keep("teeth means by", six(emmeans(teeth, "supp", by = "dose")))
keep("teeth cells", six(emmeans(teeth, c("dose", "supp"))))
for (adjust in c("tukey", "holm", "bonferroni", "none"))
  keep(paste("teeth pairs", adjust), six(pairs(emmeans(teeth, "dose", by = "supp")), adjust = adjust))

jobs <- lm(prestige ~ type * log(income) + poly(education, 2) + women, Prestige)
keep("jobs means", six(emmeans(jobs, "type")))
keep("jobs at", six(emmeans(jobs, "type", by = "income", at = list(income = c(4000, 12000), women = 50))))
keep("jobs robust pairs", six(pairs(emmeans(jobs, "type", vcov. = hccm(jobs, "hc3")))))
keep("jobs vif", vif(lm(prestige ~ type + log(income) + poly(education, 2) + women, Prestige)))

# A number with two values is averaged over both, like a category.
cars <- lm(mpg ~ factor(cyl) + am + wt + offset(0.1 * qsec), mtcars, weights = carb)
keep("cars means", six(emmeans(cars, "cyl")))

# No car has eight cylinders and four gears.
empty <- lm(mpg ~ factor(cyl) * factor(gear), mtcars)
keep("empty means", six(emmeans(empty, "cyl")))
keep("empty pairs", six(pairs(emmeans(empty, "cyl", by = "gear"))))

lines <- lm(prestige ~ type * income + education, Prestige)
keep("lines slopes", six(emtrends(lines, "type", var = "income")))
curve <- lm(prestige ~ income + I(income^2) + education, Prestige)
keep("curve peak", deltaMethod(curve, "-a / (2 * b)", parameterNames = c("c", "a", "b", "e"))[1:2])
keep("curve ratio", deltaMethod(curve, "log(e) * sqrt(a)^3", vcovHC(curve, "HC1"), parameterNames = c("c", "a", "b", "e"))[1:2])

sums <- list(rank = contr.sum, sex = contr.sum, discipline = contr.sum)
pay <- lm(salary ~ rank * sex * discipline + yrs.service * discipline, Salaries, contrasts = sums)
terms <- function(table) table[rownames(table) != "Residuals", intersect(c("Df", "F", "F value", "Pr(>F)"), names(table))]
answers[["pay terms"]] <- attr(pay$terms, "term.labels")
keep("pay 3", terms(Anova(pay, type = 3)))
keep("pay 3 robust", terms(Anova(pay, type = 3, white.adjust = "hc3")))
keep("pay 2 robust", terms(Anova(pay, type = 2, white.adjust = "hc3")))
nested <- lapply(c("rank", "rank + discipline", "rank * discipline + sex"), function(right) lm(as.formula(paste("salary ~", right)), Salaries))
keep("pay nested", do.call(anova, nested))
keep("pay nested robust", waldtest(nested[[2]], nested[[3]], vcov = vcovHC(nested[[3]], "HC1"))[2, 3:4])

# Booleans are factors, so type III averages over them.
options(contrasts = c("contr.sum", "contr.poly"))
paid <- transform(Salaries, male = sex == "Male", applied = discipline == "B")
for (right in c("rank * male", "male * applied * yrs.service", "rank * I(yrs.service > 3) + male"))
  keep(paste("boolean", right), terms(Anova(lm(as.formula(paste("salary ~", right)), paid), type = 3)))
keep("boolean robust", terms(Anova(lm(salary ~ rank * male, paid), type = 3, white.adjust = "hc3")))
options(contrasts = c("contr.treatment", "contr.poly"))

# Each number of cylinders has engines of its own, and only some numbers of gears.
autos <- transform(mtcars, cyl = factor(cyl), gear = factor(gear), am = factor(am), engine = paste(cyl, carb))
within <- lm(mpg ~ cyl / engine + am + wt, autos)
keep("nested means", six(emmeans(within, "cyl")))
keep("nested pairs", six(pairs(emmeans(within, "cyl"))))
keep("nested other", six(emmeans(within, "am")))
keep("nested inner", six(emmeans(within, "engine")))
keep("nested twice", six(emmeans(lm(mpg ~ am / cyl / gear, autos), "am")))
writeLines(toJSON(answers, digits = 13, na = "null"), "questions.json")
