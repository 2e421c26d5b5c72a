"""The task base class, the result record, and the statistics that all tasks share."""
