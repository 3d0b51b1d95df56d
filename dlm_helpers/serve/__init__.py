"""An HTTP server with OpenAI's interface and Mercury's additions to it. It needs the `serve` extra."""
