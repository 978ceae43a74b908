"""The policy behind the OpenAI and Anthropic APIs."""
