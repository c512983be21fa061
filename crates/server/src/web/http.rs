//! As much of HTTP/1.1 as requests without bodies need. What a request says never reaches a log or an error.

use std::borrow::Cow;
use std::io::{self, ErrorKind, Read, Write};

use outboard_protocol::control::{Reason, Refusal};

/// Browsers send every cookie of the host, whichever port set it.
const MAX_HEAD_BYTES: usize = 32 << 10;
const MAX_HEADERS: usize = 100;

/// No script, style or connection but our own, and no framing.
const ALWAYS: &str = "Cache-Control: no-store\r\n\
    X-Content-Type-Options: nosniff\r\n\
    Referrer-Policy: no-referrer\r\n\
    Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'\r\n";

/// Not `Debug`, as it holds the token.
pub struct Request {
    pub method: String,
    pub path: String,
    query: String,
    pub host: String,
    pub token: Option<String>,
    pub keep_alive: bool,
}

impl Request {
    /// No value that we take needs escaping, so none is undone.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }

    fn new(head: &httparse::Request) -> Request {
        let header = |name: &str| {
            let found = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
            found.map(|header| String::from_utf8_lossy(header.value).trim().to_owned())
        };
        let target = head.path.unwrap_or_default();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let bearer = |value: String| {
            let (scheme, token) = value.split_once(' ')?;
            scheme.eq_ignore_ascii_case("bearer").then(|| token.trim().to_owned())
        };
        // A body is never read, so nothing after it could be understood.
        let has_body = header("transfer-encoding").is_some() || header("content-length").is_some_and(|len| len != "0");
        let closing = header("connection").is_some_and(|value| value.to_ascii_lowercase().contains("close"));
        Request {
            method: head.method.unwrap_or_default().into(),
            path: path.into(),
            query: query.into(),
            host: header("host").unwrap_or_default(),
            token: header("authorization").and_then(bearer),
            keep_alive: head.version == Some(1) && !has_body && !closing,
        }
    }
}

/// The next request, or the answer with which to end the connection. `unread` keeps what has come early.
pub fn read(stream: &mut impl Read, unread: &mut Vec<u8>) -> io::Result<Result<Request, Response>> {
    loop {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        match head.parse(unread) {
            Ok(httparse::Status::Complete(len_bytes)) => {
                let request = Request::new(&head);
                unread.drain(..len_bytes);
                return Ok(Ok(request));
            }
            Ok(httparse::Status::Partial) if unread.len() < MAX_HEAD_BYTES => {}
            Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
                let limit = format!("the limit is {MAX_HEADERS} headers and {MAX_HEAD_BYTES} bytes; send less");
                return Ok(Err(Response::error(431, &limit)));
            }
            Err(error) => return Ok(Err(Response::error(400, &format!("this is not HTTP/1.1: {error}")))),
        }
        let mut piece = [0; 4096];
        let room_bytes = piece.len().min(MAX_HEAD_BYTES - unread.len());
        match stream.read(&mut piece[..room_bytes])? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => unread.extend(&piece[..count]),
        }
    }
}

pub struct Response {
    pub status: u16,
    headers: Vec<(&'static str, String)>,
    body: Cow<'static, str>,
}

impl Response {
    pub fn new(status: u16, content_type: &str, body: impl Into<Cow<'static, str>>) -> Response {
        Response { status, headers: vec![("Content-Type", content_type.into())], body: body.into() }
    }

    pub fn json(status: u16, value: &serde_json::Value) -> Response {
        Response::new(status, "application/json", format!("{value}\n"))
    }

    pub fn error(status: u16, message: &str) -> Response {
        Response::json(status, &serde_json::json!({ "error": message }))
    }

    pub fn with(mut self, header: &'static str, value: impl Into<String>) -> Response {
        self.headers.push((header, value.into()));
        self
    }

    pub fn send(&self, stream: &mut impl Write, with_body: bool, stay: bool) -> io::Result<()> {
        let mut text = format!("HTTP/1.1 {} \r\n{ALWAYS}Content-Length: {}\r\n", self.status, self.body.len());
        text.extend(self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        text += if stay { "\r\n" } else { "Connection: close\r\n\r\n" };
        text += if with_body { &self.body } else { "" };
        stream.write_all(text.as_bytes())?;
        stream.flush()
    }
}

impl From<Refusal> for Response {
    fn from(Refusal { reason, message }: Refusal) -> Response {
        let status = match reason {
            Reason::Token => return Response::error(401, &message).with("WWW-Authenticate", "Bearer"),
            Reason::Malformed => 400,
            Reason::Forbidden => 403,
            Reason::NotFound => 404,
            Reason::Limit => 429,
            _ => 500,
        };
        Response::error(status, &message)
    }
}
