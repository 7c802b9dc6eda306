FROM python:3.14-slim-trixie AS build
# The extras of pyproject.toml to install. The image is for serving: train outside it.
ARG EXTRAS=avro,protobuf,storage
COPY . /source
RUN python -m venv /opt/curbcast && /opt/curbcast/bin/pip install --no-cache-dir "/source[${EXTRAS}]"

FROM python:3.14-slim-trixie
RUN useradd --create-home --uid 10001 curbcast
COPY --from=build /opt/curbcast /opt/curbcast
# The kernels are compiled for a generic CPU, so the cache is valid on every host.
ENV PATH=/opt/curbcast/bin:$PATH PYTHONUNBUFFERED=1 XDG_CACHE_HOME=/home/curbcast/.cache NUMBA_CPU_NAME=generic
USER 10001
WORKDIR /home/curbcast
RUN python -m curbcast.operations.compile_kernels
ENTRYPOINT ["curbcast"]
CMD ["worker"]
