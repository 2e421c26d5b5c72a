ARG BASE_IMAGE=debian:bookworm-slim
FROM ${BASE_IMAGE}
COPY worker.pl /
ENTRYPOINT ["perl", "/worker.pl"]
