"""One recipe's history of nightly runs, and whether the latest is a jump or a drift."""
