"""Speed on a real GPU, with random models of Qwen3's shapes, so that nothing is downloaded."""
