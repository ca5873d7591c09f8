//! Puts TLS in front of a plain server.

use std::pin::Pin;

use openssl::ssl::{Ssl, SslAcceptor, SslFiletype, SslMethod};
use tokio::net::{TcpListener, TcpStream};
use tokio_openssl::SslStream;

/// Returns the loopback port that leads to `target`.
pub fn tls_front([certificate, key]: &[String; 2], target: u16) -> u16 {
    let mut builder = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server()).unwrap();
    builder.set_certificate_chain_file(certificate).unwrap();
    builder.set_private_key_file(key, SslFiletype::PEM).unwrap();
    let acceptor = builder.build();
    let port = testbed::free_port();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let listener = runtime.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
    std::thread::spawn(move || {
        runtime.block_on(async {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(acceptor.clone(), client, target));
            }
        })
    });
    port
}

async fn relay(acceptor: SslAcceptor, client: TcpStream, target: u16) -> anyhow::Result<()> {
    let mut client = SslStream::new(Ssl::new(acceptor.context())?, client)?;
    Pin::new(&mut client).accept().await?;
    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(("127.0.0.1", target)).await?).await?;
    Ok(())
}
