"""When mail may be offered: retries, whom refusals are blamed on, learned paces, quotas and warm-up."""
