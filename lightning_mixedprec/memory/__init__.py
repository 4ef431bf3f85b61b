"""`memory_budget`: measuring a step, forecasting it in other layouts, and choosing one for each batch."""
