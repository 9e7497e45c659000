//! gRPC and REST, over real sockets.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dinfer_core::error::Result;
use dinfer_core::gateway::grpc::{INFER, STREAM_INFER, infer, stream_infer};
use dinfer_core::gateway::inference::Gateway;
use dinfer_core::gateway::rest;
use dinfer_core::proto::inference::ModelStreamInferResponse;
use dinfer_core::server::access::Access;
use dinfer_core::server::compression::Coding;
use dinfer_core::server::listener::Server;
use dinfer_core::server::{events, grpc, http as web};
use dinfer_core::tensor::DType;
use h2::SendStream;
use h2::client::{ResponseFuture, SendRequest};
use prost::Message;

use crate::protobuf::message;
use crate::support::{PATIENCE, Served, block_on, tensor, wait_until};

const LIVE: &str = "/inference.GRPCInferenceService/ServerLive";
const LIMIT: usize = 1 << 20;
pub const BODY: &[u8] = br#"{"inputs":[{"name":"x","datatype":"INT8","shape":[1],"data":[7]}]}"#;

struct Calls(Arc<Gateway>, Arc<Server>, Vec<web::Route>);

impl grpc::Service for Calls {
    const PINGS: bool = false;

    async fn call(&self, call: &mut grpc::Call) -> Result<()> {
        match call.head.uri.path() {
            INFER | LIVE => infer(&self.0, call).await,
            STREAM_INFER => stream_infer(&self.0, call, &self.1.stopping).await,
            _ => panic!("on purpose"),
        }
    }
}

impl web::Service for Calls {
    fn routes(&self) -> &[web::Route] {
        &self.2
    }

    async fn call(&self, request: web::Request) -> Result<web::Response> {
        if request.route == 2 {
            let endless = |events: tokio::sync::mpsc::Sender<_>| async move {
                events.send(Some("first".into())).await.unwrap();
                std::future::pending().await
            };
            return events::respond(request, endless, web::error_json).await;
        }
        assert_eq!(request.route, 0, "on purpose");
        rest::infer(&self.0, request, LIMIT).await
    }
}

pub struct Ports {
    pub served: Served,
    server: Arc<Server>,
    grpc: SocketAddr,
    http: SocketAddr,
}

impl Ports {
    pub fn new(patience: Duration) -> Self {
        let (served, server) = (Served::plain(DType::Int8), Server::new(Access::default(), LIMIT, patience));
        let route =
            |path: &str| web::Route { method: "POST".into(), path: path.into(), call: "ModelInfer".into() };
        let routes = vec![route("/{name}/infer"), route("/panic"), route("/events")];
        let calls = Arc::new(Calls(served.gateway.clone(), server.clone(), routes));
        let [first, second] = [(); 2].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
        let (grpc, http, same) = (first.local_addr().unwrap(), second.local_addr().unwrap(), calls.clone());
        server.listen(first, None, move |socket| grpc::serve(same.1.clone(), same.clone(), socket)).unwrap();
        server
            .listen(second, None, move |socket| web::serve(calls.1.clone(), calls.clone(), socket))
            .unwrap();
        Self { served, server, grpc, http }
    }

    pub fn channel(&self) -> Channel {
        block_on(async {
            let socket = tokio::net::TcpStream::connect(self.grpc).await.unwrap();
            socket.set_nodelay(true).unwrap();
            let (sender, connection) = h2::client::handshake(socket).await.unwrap();
            tokio::spawn(connection);
            Channel(sender)
        })
    }

    pub fn connection(&self) -> Connection {
        let socket = TcpStream::connect(self.http).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Connection(BufReader::new(socket))
    }
}

impl Drop for Ports {
    fn drop(&mut self) {
        block_on(self.server.stop(Duration::ZERO));
    }
}

pub struct Channel(SendRequest<Bytes>);

impl Channel {
    fn open(
        &self,
        method: &str,
        headers: &[(&str, &str)],
        body: Vec<u8>,
        ends: bool,
    ) -> (ResponseFuture, SendStream<Bytes>) {
        let mut head =
            http::Request::post(format!("http://test{method}")).header("content-type", "application/grpc");
        for (name, value) in headers {
            head = head.header(*name, *value);
        }
        let mut sender = block_on(self.0.clone().ready()).unwrap();
        let (response, mut stream) = sender.send_request(head.body(()).unwrap(), false).unwrap();
        stream.send_data(body.into(), ends).unwrap();
        (response, stream)
    }

    pub fn call(&self, method: &str, headers: &[(&str, &str)], body: Vec<u8>) -> (u32, Vec<Bytes>) {
        outcome(self.open(method, headers, body, true).0)
    }
}

/// The status, and the messages before it.
fn outcome(response: ResponseFuture) -> (u32, Vec<Bytes>) {
    block_on(async {
        let (head, body) = response.await.unwrap().into_parts();
        let (mut incoming, mut messages) = (grpc::Incoming::of_client(body), Vec::new());
        while let Some(message) = incoming.message().await.unwrap() {
            messages.push(message.data);
        }
        let trailers = incoming.trailers().await.unwrap_or(head.headers);
        (trailers["grpc-status"].to_str().unwrap().parse().unwrap(), messages)
    })
}

pub struct Connection(BufReader<TcpStream>);

impl Connection {
    /// Like most clients, it reads nothing until it has sent all.
    pub fn post(&mut self, path: &str, headers: &str, body: &[u8]) -> (u16, Vec<u8>) {
        let head =
            format!("POST {path} HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
        self.0.get_mut().write_all(&[head.as_bytes(), body].concat()).unwrap();
        let lines: Vec<_> =
            (&mut self.0).lines().map(|line| line.unwrap()).take_while(|line| !line.is_empty()).collect();
        let length = lines.iter().find_map(|line| line.strip_prefix("Content-Length: ")).unwrap();
        let mut body = vec![0; length.parse().unwrap()];
        self.0.read_exact(&mut body).unwrap();
        (lines[0][9..12].parse().unwrap(), body)
    }
}

pub fn framed(flag: u8, message: &[u8]) -> Vec<u8> {
    [&[flag][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

pub fn of_size(size: usize) -> Vec<u8> {
    message(&tensor(DType::Int8, &[size], vec![7; size])).encode_to_vec()
}

#[test]
fn a_panic_fails_one_call_and_not_its_connection() {
    let ports = Ports::new(PATIENCE);
    let (channel, closed) = (ports.channel(), ports.served.echo.gate.write());
    let (under_way, _) = channel.open(INFER, &[], framed(0, &of_size(1)), true);
    assert_eq!(channel.call("/test/Panic", &[], Vec::new()).0, 13);
    drop(closed);
    assert_eq!(outcome(under_way).0, 0);

    let mut connection = ports.connection();
    assert_eq!(connection.post("/panic", "", BODY).0, 500);
    assert_eq!(connection.post("/m/infer", "", BODY).0, 200);
}

#[test]
fn each_wrong_call_has_its_status() {
    let ports = Ports::new(PATIENCE);
    let (channel, good) = (ports.channel(), of_size(100_000));
    let pack = |plain: Vec<u8>| framed(1, &Coding::Gzip.pack(&[plain.into()]).unwrap());
    let (gzip, large) = (("grpc-encoding", "gzip"), "a".repeat(40_000));
    for (header, body, status) in [
        (gzip, pack(good.clone()), 0),
        (("grpc-timeout", "99999999H"), framed(0, &good), 0),
        (("grpc-timeout", "1s"), framed(0, &good), 13),
        (("large", &large), framed(0, &good), 8),
        (("grpc-encoding", "snappy"), pack(good.clone()), 12),
        (gzip, pack(of_size(LIMIT)), 8),
        (gzip, framed(0, &of_size(4 * LIMIT)), 8),
        (gzip, framed(1, &good), 13),
        (gzip, framed(0, &good)[..1000].into(), 13),
        (gzip, framed(0, &good[..1000]), 3),
        (gzip, framed(0, &good).repeat(2), 12),
        (gzip, Vec::new(), 12),
    ] {
        assert_eq!(channel.call(INFER, &[header], body).0, status, "{}", header.0);
    }
    assert!(grpc::parse_timeout(b"99999999H").unwrap().as_nanos() < i64::MAX as u128);
}

#[test]
fn what_needs_no_token_must_be_small() {
    let ports = Ports::new(PATIENCE);
    for (size, grpc_status, http_status) in [(60_000, 0, 200), (66_000, 8, 431)] {
        assert_eq!(ports.channel().call(LIVE, &[], framed(0, &of_size(size))).0, grpc_status);
        let header = format!("Padding: {}\r\n", "p".repeat(size));
        assert_eq!(ports.connection().post("/m/infer", &header, BODY).0, http_status);
    }
}

#[test]
fn a_call_that_is_cancelled_or_expires_gives_up_its_place() {
    let ports = Ports::new(PATIENCE);
    let (channel, _closed) = (ports.channel(), ports.served.echo.gate.write());
    for (method, count) in [(INFER, 1), (STREAM_INFER, 5)] {
        let body = framed(0, &of_size(1)).repeat(count);
        let (_response, mut stream) = channel.open(method, &[], body.clone(), true);
        wait_until(|| ports.served.queued() == count);
        stream.send_reset(h2::Reason::CANCEL);
        assert_eq!(channel.call(method, &[("grpc-timeout", "20m")], body).0, 4);
        wait_until(|| ports.served.queued() == 0);
    }
    let mut connection = ports.connection();
    let head = format!("POST /m/infer HTTP/1.1\r\nContent-Length: {}\r\n\r\n", BODY.len());
    connection.0.get_mut().write_all(&[head.as_bytes(), BODY].concat()).unwrap();
    wait_until(|| ports.served.queued() == 1);
    drop(connection);
    wait_until(|| ports.served.queued() == 0);
}

#[test]
fn a_stream_is_answered_in_order_and_outlives_errors() {
    let ports = Ports::new(PATIENCE);
    let sent = |size| framed(0, &if size % 7 == 3 { vec![0xff] } else { of_size(size) });
    let (status, answers) = ports.channel().call(STREAM_INFER, &[], (0..600).flat_map(sent).collect());
    assert_eq!((status, answers.len()), (0, 600));
    for (size, answer) in answers.into_iter().enumerate() {
        let answer = ModelStreamInferResponse::decode(answer).unwrap();
        let given = answer.infer_response.unwrap().raw_output_contents.first().map(Bytes::len);
        assert_eq!(
            (given, answer.error_message.is_empty()),
            ((size % 7 != 3).then_some(size), size % 7 != 3)
        );
    }
}

#[test]
fn a_stream_runs_few_requests_at_once_if_their_answers_may_be_of_any_size() {
    let ports = Ports::new(PATIENCE);
    let (channel, small) = (ports.channel(), framed(0, &of_size(1)));
    assert_eq!(channel.call(STREAM_INFER, &[], small.repeat(50)).0, 0);
    let closed = ports.served.echo.gate.write();
    let (response, mut stream) = channel.open(STREAM_INFER, &[], small.repeat(100), false);
    wait_until(|| ports.served.queued() >= 17);
    // These come while the stream waits, in frames that end anywhere.
    for (place, piece) in small.repeat(300).chunks(7).enumerate() {
        stream.send_data(Bytes::copy_from_slice(piece), 7 * (place + 1) >= 300 * small.len()).unwrap();
    }
    assert_eq!(channel.call("/test/Panic", &[], Vec::new()).0, 13);
    assert_eq!(ports.served.queued(), 17, "16 run, and one waits for room");
    drop(closed);
    let (status, answers) = outcome(response);
    assert!(status == 0 && answers.len() == 400 && answers.iter().all(|answer| *answer == answers[0]));
}

#[test]
fn a_stream_is_served_while_clients_leave_and_what_outlasts_the_stop_gets_a_last_error() {
    let ports = Ports::new(PATIENCE);
    let (channel, one, mut events) = (ports.channel(), framed(0, &of_size(1)), ports.connection());
    let (response, mut stream) = channel.open(STREAM_INFER, &[], one.clone(), false);
    wait_until(|| ports.served.echo.runs.lock().len() == 1);
    events.0.get_mut().write_all(b"POST /events HTTP/1.1\r\nContent-Length: 0\r\n\r\n").unwrap();
    events.0.fill_buf().unwrap();

    block_on(ports.server.leave(Duration::from_millis(50)));
    stream.send_data(one.into(), false).unwrap();
    wait_until(|| ports.served.echo.runs.lock().len() == 2);
    block_on(ports.server.stop(Duration::from_millis(300)));
    let (status, answers) = outcome(response);
    assert_eq!((status, answers.len()), (14, 2));
    let text = std::io::read_to_string(events.0).unwrap();
    assert!(text.contains("The server has stopped before") && text.ends_with("\r\n0\r\n\r\n"), "{text}");
}

#[test]
fn what_stands_still_is_ended() {
    let ports = Ports::new(Duration::from_millis(300));
    let silent = ports.connection();
    let mut half_sent = ports.connection();
    half_sent.0.get_mut().write_all(b"POST /m/infer HTTP/1.1\r\nHost").unwrap();
    let (response, _stream) = ports.channel().open(INFER, &[], framed(0, &of_size(9))[..9].into(), false);
    assert_eq!(outcome(response).0, 4);
    for mut connection in [silent, half_sent] {
        connection.0.read_to_end(&mut Vec::new()).unwrap();
    }
}

#[test]
fn a_client_that_is_refused_early_still_gets_its_status() {
    let ports = Ports::new(PATIENCE);
    let (mut connection, large) = (ports.connection(), vec![b' '; 24 << 20]);
    assert_eq!(connection.post("/m/infer", "", &large).0, 413);
    assert_eq!(connection.post("/absent", "", &large).0, 404);
    assert_eq!(connection.post("/m/infer", "Origin: http://other\r\nConnection: close\r\n", &large).0, 403);
}

#[test]
fn a_body_with_no_json_is_the_one_input() {
    let ports = Ports::new(PATIENCE);
    let headers = "Inference-Header-Content-Length: 0\r\nAccept-Encoding: gzip\r\n";
    let (status, packed) = ports.connection().post("/%6d/infer", headers, b"abc");
    let body = Coding::Gzip.unpack(&packed, LIMIT, None).ok().unwrap();
    assert!(status == 200 && body.ends_with(br#""shape":[3],"parameters":{"binary_data_size":3}}]}abc"#));
}
