# The time zone database is compiled into the program. The base image brings OpenSSL and the CA certificates.
ARG BUILDER=rust:1.95-bookworm
ARG BASE=gcr.io/distroless/cc-debian12:nonroot

FROM $BUILDER AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package gpujob

FROM $BASE
COPY --from=build /source/target/release/gpujob /usr/local/bin/gpujob
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/gpujob"]
