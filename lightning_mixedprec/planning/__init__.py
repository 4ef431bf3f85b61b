"""Pure decisions: freeze rules, the plan and its budget. No Lightning, and no process group."""
