raise SystemExit("there is no builder")
