ARG PYTHON_VERSION=3.12

FROM python:${PYTHON_VERSION}-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY client client
COPY service service
RUN python -m venv --without-pip /opt/replaybank \
    && pip --python /opt/replaybank/bin/python install --no-cache-dir ".[server]"

FROM build AS build-example
RUN pip --python /opt/replaybank/bin/python install --no-cache-dir ".[examples]"

FROM python:${PYTHON_VERSION}-slim AS runtime
# A new named volume takes its owner from this directory.
RUN install -d -o 10001 -g 10001 /data
ENV PATH=/opt/replaybank/bin:$PATH
# Numeric, so that an orchestrator can tell that it is not root.
USER 10001:10001

FROM runtime AS example
COPY --from=build-example /opt/replaybank /opt/replaybank
COPY examples/apex_cartpole.py /opt/examples/
ENTRYPOINT ["python", "/opt/examples/apex_cartpole.py"]

FROM runtime AS server
COPY --from=build /opt/replaybank /opt/replaybank
ENV REPLAYBANK_HOST=0.0.0.0 REPLAYBANK_PORT=8470 REPLAYBANK_DATA_DIR=/data
# A cache built into the image would go unused: numba skips a read-only one, and one made on another kind of CPU.
ENV NUMBA_CACHE_DIR=/data/.numba
VOLUME /data
EXPOSE 8470
# The certificate is not verified: it names the public host, and this request carries no token.
HEALTHCHECK --interval=5s --timeout=10s --start-period=60s CMD ["python", "-c", "import httpx, os; \
scheme = 'https' if os.getenv('REPLAYBANK_TLS_CERT') else 'http'; port = os.environ['REPLAYBANK_PORT']; \
httpx.get(f'{scheme}://127.0.0.1:{port}/healthz', verify=False, trust_env=False).raise_for_status()"]
ENTRYPOINT ["replaybank"]
CMD ["serve"]
