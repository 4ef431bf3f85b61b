"""Pure decisions: dtypes, names, freeze rules and the plan. Imports no Lightning."""
