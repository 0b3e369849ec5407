"""The remedy table, which the plan, the retry, the report and the docs all read."""
