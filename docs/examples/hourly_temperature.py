"""An auto-regressive model of hourly temperature, beside two simple predictors.

The textbook uses Los Angeles in May 2016. This is New York's JFK airport in May 2013.
"""

import lsqformula as lsq

weather = lsq.datasets.load("temperature")
fit = weather.lsq.ar("temp", memory=8, time="time", cv=5)
print(fit.summary())
print(fit.baselines(lags=[1, 24]))
print(fit.forecast(6))
