"""Prints seeded random formulas over the frame of lm.R, as an R user would type them."""

import random

NUMBERS = """x; z; w; k; xm; log(w); sqrt(w); exp(z); abs(x); I(x^2); I(x * z); I(1/w); I(-x^3 + z)
log(w, 2); log1p(tied); I(k %% 2); I(tied %/% 4); I(x %% 0.75); floor(w); ceiling(x); round(w)
round(z, digits = 1); signif(w, 1); trunc(z); sign(x); as.integer(w); as.numeric(k); tanh(x)
cos(2 * pi * w / 5); atan2(x, z); acosh(w); plogis(x); qlogis(w / 10); pnorm(z); lgamma(w)
factorial(k); pmax(x, 0); pmin(x, z, 0.5); pmax(xm, x, na.rm = TRUE); pmin(xm, 0); nchar(tied)
ifelse(x > 0, z, w); ifelse(x > 0, xm, 0); ifelse(is.na(xm), 0, xm); ifelse(z > 1, NA, x)
ifelse(gm == "a", 1, 3); as.numeric(x > 0 | xm > 0); as.numeric(!(g %in% c("a", "c")))
I((x > 0) * x); I(w * (k %in% 2:3)); as.numeric(xor(x > 0, z > 0)); as.numeric(gm != "b" & x < 0)
poly(x, 2, raw = TRUE); poly(w, degree = 2L, raw = T); poly(x, z, degree = 2, raw = TRUE)
bs(w, knots = 5, Boundary.knots = c(0, 10), degree = 2); ns(w, knots = 4, Boundary.knots = c(2, 8))
bs(w, knots = c(4, 6), Boundary.knots = c(2, 8), degree = 1)"""
LEARNED = """scale(x); scale(w, scale = FALSE); scale(w, center = FALSE); I(x - mean(x)); poly(x, 2)
poly(w, 3); poly(x, w, degree = 2); I(w / sd(w)); I(z / max(z)); pmax(w - median(w), 0)
bs(w, df = 4); bs(tied, df = 5); splines::ns(x, df = 2); ns(tied, 3); cut(w, 3)
ns(w, knots = quantile(w, c(0.3, 0.7))); cut(x, c(-Inf, median(x), Inf))
cut(z, quantile(z, probs = seq(0, 1, 0.5)), include.lowest = TRUE); cut(w, 3, labels = FALSE)"""
CATEGORIES = """g; h; gm; factor(k); as.factor(g); factor(g, levels = c("c", "a", "b")); ordered(k)
factor(k, 4:1); factor(k, labels = c("lo", "lo", "mid", "hi")); relevel(factor(g), ref = "c")
relevel(factor(k), "3"); relevel(factor(g), 2); C(factor(g), contr.sum); as.character(k)
C(factor(k), contr.helmert); C(factor(g), contr.treatment, base = 3); C(factor(g), contr.SAS)
factor(g, ordered = TRUE); interaction(h, x > 0); interaction(g, h, sep = "_"); toupper(h)
cut(w, c(0, 5, 10)); cut(k, 0:4, right = FALSE, include.lowest = TRUE); factor(x > 0)
cut(w, seq(0, 9, by = 3), labels = c("s", "m", "l")); ifelse(x > 0, "up", "down")
cut(w, c(0, 3, 6, 9), ordered_result = TRUE); factor(k %% 2); ifelse(z > 1, NA, h)"""
TESTS = """(z > 0); I(x > 0 & z < 1); I(x > 0 | xm > 0); I(gm %in% c("a", "b")); is.na(xm)
(g == "a"); I(!(k >= 3))"""
RESPONSES = ["y"] * 6 + ["log(y + 5)", "I(y - x)", "sqrt(abs(y))", "I(y > 5)"]
FORMS = [
    "{} + {}", "{} + {} + {}", "{} * {}", "{0} + {1} + {0}:{1}", "{}:{}", "{} + {}:{}", "{} / {}",
    "{0} + {1} %in% {0}", "({} + {} + {})^2", "({} + {}) * {}", "({} + {}):{}", "({} + {}) / {}",
    "{0} * {1} - {0}", "{0} * {1} + {2} - {0}:{1}", "({} + {} - 1)^2", "(0 + {}) + {}",
    "({} - 1) * {}", "(1 + {}) * {}", "{} + {} - (1 + w)", "{0}:{1} + {0}:{2}", "{} + offset(z)",
    "{} + offset(log(w)) + {}", "0 + {} + 1", "{} %in% {}",
]  # fmt: skip


def listed(text):
    return [part.strip() for part in text.replace("\n", ";").split(";")]


def formulas(count, seed=0):
    pick = random.Random(seed)
    pools = [listed(text) for text in (NUMBERS, LEARNED, CATEGORIES, TESTS)]
    yield from (f"y ~ {factor}" for pool in pools for factor in pool)
    for _ in range(count):
        factors = [pick.choice(pool) for pool in pick.choices(pools, [5, 2, 5, 1], k=3)]
        right = pick.choice(FORMS).format(*factors)
        right = pick.choice(["{}"] * 6 + ["0 + {}", "{} - 1", "-1 + {}"]).format(right)
        yield f"{pick.choice(RESPONSES)} ~ {right}"


if __name__ == "__main__":
    print("\n".join(formulas(400)))
