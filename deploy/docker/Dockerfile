# The CPU build. Not yet built with a container engine. From the checkout's root:
#   docker build --file deploy/docker/Dockerfile --tag muond .
FROM mambaorg/micromamba:2 AS package
USER root
RUN micromamba create --yes --prefix /opt/tools --channel conda-forge rattler-build
COPY . /source
RUN /opt/tools/bin/rattler-build build --recipe /source/deploy/conda --channel conda-forge \
      --output-dir /channel \
 && micromamba create --yes --prefix /opt/muond --channel /channel --channel conda-forge muond

FROM debian:bookworm-slim
# Open MPI looks for ssh even on one host.
RUN apt-get update && apt-get install --yes --no-install-recommends openssh-client \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 1000 --create-home --home-dir /var/lib/muond muond
COPY --from=package /opt/muond /opt/muond
ENV PATH=/opt/muond/bin:$PATH MUOND_HOME=/var/lib/muond
USER muond
WORKDIR /data
VOLUME /var/lib/muond
CMD ["muond", "--config", "/opt/muond/share/muond/deploy/muond.yaml"]
