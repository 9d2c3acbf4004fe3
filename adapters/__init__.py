"""Agent frameworks, MCP and the inference of intents. They use the client, and nothing else of ours."""
