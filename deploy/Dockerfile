# From the repository's root:
#   docker build -f deploy/Dockerfile -t farstage .       # for NVIDIA cards, add --build-arg EXTRAS=[cuda]
#   docker run -p 8000:8000 -e FARSTAGE_API_KEY -v farstage:/home/farstage/.cache farstage serve --host 0.0.0.0
FROM python:3.12-slim

# nvcc needs g++, and it stays in the image: the kernels are built for what runs them, at the first start.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /source/
COPY engine /source/engine
COPY models /source/models
COPY transport /source/transport
COPY bench /source/bench
ARG EXTRAS=""
RUN pip install --no-cache-dir "/source${EXTRAS}" && useradd --create-home farstage

USER farstage
RUN mkdir /home/farstage/.cache
EXPOSE 8000 9000
ENTRYPOINT ["farstage"]
# Serving beyond loopback is never the default, since it may have no key.
CMD ["--help"]
