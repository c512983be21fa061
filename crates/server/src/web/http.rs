//! As much of HTTP/1.1 as requests without bodies need. What a request says never reaches a log or an error.

use std::borrow::Cow;
use std::io::{self, ErrorKind, Read, Write};

use outboard_protocol::control::{Answer, Reason, Refusal};

/// The limit on a request's head. It is large, as browsers send every cookie of the host, whichever port set it.
const MAX_HEAD_BYTES: usize = 32 << 10;
const MAX_HEADERS: usize = 100;

/// The headers of every response. They allow no script, style or connection but the server's own, and no framing.
const SECURITY_HEADERS: &str = "Cache-Control: no-store\r\n\
    X-Content-Type-Options: nosniff\r\n\
    Referrer-Policy: no-referrer\r\n\
    Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'\r\n";

/// The head of a request. It is not `Debug`, as it holds a token.
pub struct Request {
    /// The method, such as `GET`.
    pub method: String,
    /// The target without its query.
    pub path: String,
    query: String,
    has_body: bool,
    /// The `Host` header, which is empty if there was none.
    pub host: String,
    /// The bearer token.
    pub token: Option<String>,
    /// Whether another request can follow on the connection.
    pub keep_alive: bool,
}

impl Request {
    /// Returns a parameter of the query.
    pub fn parameter(&self, name: &str) -> Option<String> {
        form_urlencoded::parse(self.query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value.into())
    }

    /// Refuses a query with a parameter that is not among `names`. A change must not silently do less than was meant.
    pub fn require_only(&self, names: &[&str]) -> Answer<()> {
        if form_urlencoded::parse(self.query.as_bytes()).all(|(key, _)| names.contains(&&*key)) && !self.has_body {
            return Ok(());
        }
        Err(Refusal::new(
            Reason::Malformed,
            format!("this route takes no body, and in its query only {}", names.join(", ")),
        ))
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
            has_body,
            host: header("host").unwrap_or_default(),
            token: header("authorization").and_then(bearer),
            keep_alive: head.version == Some(1) && !has_body && !closing,
        }
    }
}

/// Reads the next request, or returns the response with which to end the connection. `unread` keeps the bytes that have
/// come early.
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

/// What becomes of a connection after a response.
#[derive(Clone, Copy, PartialEq)]
pub enum Afterwards {
    /// The connection takes another request.
    KeepAlive,
    /// The connection is closed.
    Close,
}

/// A response that has not been sent yet.
pub struct Response {
    /// The status code.
    pub status: u16,
    headers: Vec<(&'static str, String)>,
    body: Cow<'static, str>,
}

impl Response {
    /// Returns a response with any kind of body.
    pub fn new(status: u16, content_type: &str, body: impl Into<Cow<'static, str>>) -> Response {
        Response { status, headers: vec![("Content-Type", content_type.into())], body: body.into() }
    }

    /// Returns a response with a body of JSON.
    pub fn json(status: u16, value: &serde_json::Value) -> Response {
        Response::new(status, "application/json", format!("{value}\n"))
    }

    /// Returns a response whose JSON body has `message` as its `error`.
    pub fn error(status: u16, message: &str) -> Response {
        Response::json(status, &serde_json::json!({ "error": message }))
    }

    /// Adds a header.
    pub fn with_header(mut self, header: &'static str, value: impl Into<String>) -> Response {
        self.headers.push((header, value.into()));
        self
    }

    /// Sends the response. `request` is what it answers, unless that could not be parsed.
    pub fn send(&self, stream: &mut impl Write, request: Option<&Request>, afterwards: Afterwards) -> io::Result<()> {
        let mut text =
            format!("HTTP/1.1 {} \r\n{SECURITY_HEADERS}Content-Length: {}\r\n", self.status, self.body.len());
        for (name, value) in &self.headers {
            text += &format!("{name}: {value}\r\n");
        }
        if afterwards == Afterwards::Close {
            text += "Connection: close\r\n";
        }
        text += "\r\n";
        if request.is_none_or(|request| request.method != "HEAD") {
            text += &self.body;
        }
        stream.write_all(text.as_bytes())?;
        stream.flush()
    }
}

impl From<Refusal> for Response {
    fn from(Refusal { reason, message }: Refusal) -> Response {
        let status = match reason {
            Reason::Token => return Response::error(401, &message).with_header("WWW-Authenticate", "Bearer"),
            Reason::Malformed => 400,
            Reason::Forbidden => 403,
            Reason::NotFound => 404,
            Reason::NotHead => 421,
            Reason::Limit => 429,
            _ => 500,
        };
        Response::error(status, &message)
    }
}
