"""The Space: server-rendered pages and a scoring API, on Gradio's server mode."""
