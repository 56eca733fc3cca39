-- Redis runs Lua 5.1. A file reaches another only through `require`, which main.lua supplies.
std = "lua51"
read_globals = {"redis", "cjson", "KEYS", "ARGV"}
not_globals = {"os", "io", "debug", "print"}
max_line_length = 120
