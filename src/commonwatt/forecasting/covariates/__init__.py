"""The covariate stage: a regression at the site, whose effect is removed before the model and added after it."""
