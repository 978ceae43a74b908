"""The gateway serves the policy to outside agents through the OpenAI and Anthropic APIs."""
