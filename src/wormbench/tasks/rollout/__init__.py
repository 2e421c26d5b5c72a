"""The rollout task: mouse widefield activity, forecast far ahead from a short context."""
