"""One agent over many items: `agent.map`, and the files of `celeriac map`."""
