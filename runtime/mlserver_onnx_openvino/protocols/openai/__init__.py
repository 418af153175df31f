"""OpenAI's routes: embeddings, completions, chats, responses and audio."""
