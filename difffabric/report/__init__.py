"""Plots and the HTML report. Matplotlib loads with the modules that draw."""
