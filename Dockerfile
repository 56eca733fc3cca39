FROM python:3.15-slim

WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY orchestrator orchestrator
COPY workers workers
RUN pip install --no-cache-dir ".[code,history]" "psycopg[binary]" && useradd --uid 1000 --create-home celeriac

# Your app's modules go here.
WORKDIR /app
USER celeriac
CMD ["celeriac", "worker"]
