# Fit the counterpart of population_models/CASE.toml by FOCEi, with standard errors, and print its -2 log likelihood.
# Usage: Rscript with_nlmixr2.R CASE EVENTS.csv THREAD_COUNT linCmt|ode

suppressPackageStartupMessages(library(nlmixr2))

models <- list(
  theophylline = function() {
    ini({
      t_ka <- log(1); t_cl <- log(2); t_v <- log(20)
      eta_ka ~ 0.1; eta_cl ~ 0.1; eta_v ~ 0.1
      add_sd <- 0.7
    })
    model({
      ka <- exp(t_ka + eta_ka)
      cl <- exp(t_cl + eta_cl)
      v <- exp(t_v + eta_v)
      d/dt(depot) <- -ka * depot
      d/dt(central) <- ka * depot - cl / v * central
      conc <- central / v
      conc ~ add(add_sd)
    })
  },
  warfarin = function() {
    ini({
      t_tlag <- log(0.5); t_ka <- log(1); t_cl <- log(0.1); t_v <- log(10)
      eta_tlag ~ 0.1; eta_ka ~ 0.1; eta_cl ~ 0.1; eta_v ~ 0.1
      add_sd <- 0.3; prop_sd <- 0.1
    })
    model({
      tlag <- exp(t_tlag + eta_tlag)
      ka <- exp(t_ka + eta_ka)
      cl <- exp(t_cl + eta_cl)
      v <- exp(t_v + eta_v)
      d/dt(depot) <- -ka * depot
      d/dt(central) <- ka * depot - cl / v * central
      alag(depot) <- tlag
      conc <- central / v
      conc ~ add(add_sd) + prop(prop_sd)
    })
  },
  remifentanil = function() {
    ini({
      t_cl <- log(2.5); t_vc <- log(5); t_q <- log(2); t_vp <- log(10); t_q2 <- log(0.1); t_vp2 <- log(5)
      cl_age <- 0; cl_lbm <- 0; vc_age <- 0; vc_lbm <- 0
      eta_cl ~ 0.1; eta_vc ~ 0.1; eta_q ~ 0.1; eta_vp ~ 0.1; eta_q2 ~ 0.1; eta_vp2 ~ 0.1
      log_sd <- 0.15
    })
    model({
      cl <- exp(t_cl + cl_age * (AGE - 40) / 40 + cl_lbm * log(LBM / 55) + eta_cl)
      vc <- exp(t_vc + vc_age * (AGE - 40) / 40 + vc_lbm * log(LBM / 55) + eta_vc)
      q <- exp(t_q + eta_q)
      vp <- exp(t_vp + eta_vp)
      q2 <- exp(t_q2 + eta_q2)
      vp2 <- exp(t_vp2 + eta_vp2)
      d/dt(central) <- -(cl + q + q2) / vc * central + q / vp * fast + q2 / vp2 * slow
      d/dt(fast) <- q / vc * central - q / vp * fast
      d/dt(slow) <- q2 / vc * central - q2 / vp2 * slow
      conc <- central / vc
      conc ~ lnorm(log_sd)
    })
  }
)

# Return `model` with its differential equations replaced by nlmixr2's closed-form solution.
convert_to_closed_form <- function(model) {
  statements <- body(model)[[3]][[2]]
  targets <- vapply(as.list(statements), function(line) if (is.call(line)) deparse(line[[2]]) else "", "")
  statements[[match("conc", targets)]] <- quote(conc <- linCmt())
  body(model)[[3]][[2]] <- statements[!startsWith(targets, "d/dt")]
  removeSource(model)
}

arguments <- commandArgs(trailingOnly = TRUE)
model_function <- models[[arguments[1]]]
if (arguments[4] == "linCmt") model_function <- convert_to_closed_form(model_function)
rxode2::setRxThreads(as.integer(arguments[3]))
fit <- nlmixr2(model_function, read.csv(arguments[2]), "focei", foceiControl(print = 0, calcTables = FALSE))
cat(sprintf("\n%.3f\n", -2 * fit$objDf[["Log-likelihood"]][1]))
