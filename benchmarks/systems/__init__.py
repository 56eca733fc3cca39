"""One agent loop per system. `serve(folder)` yields a function from prompts to their answers."""
