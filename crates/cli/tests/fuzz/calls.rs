//! A session's calls, decoded and made by the real worker on the simulator. Each session sets up some objects and then
//! sends calls that no honest client would. That may end the session, and nothing else.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_abi::table::{CALLS, Opcode};
use outboard_link::{Address, Link};
use outboard_protocol::calls::shadow::ShadowCopy;
use outboard_protocol::calls::*;
use outboard_protocol::control::Open;

use crate::connections::Bystander;
use crate::mutate::{Dice, EDGES, fuzz};
use crate::world::*;

const SESSIONS: u64 = 100;
const CALLS_PER_SESSION: usize = 60;
/// A worker that is busy for longer, as with a vast fill, harms only its own client. The session is then closed.
const BUSY: Duration = Duration::from_secs(5);

pub const DEVICE: u64 = 0x2000_0000_0000;
const RANGE_BYTES: u64 = 64 << 20;
const HOST: u64 = DEVICE + RANGE_BYTES;
const CHUNK_BYTES: u64 = 2 << 20;
pub const CONTEXT: ContextId = ContextId::new(0, 1);
pub const LEGACY: StreamId = StreamId::new(0, 2);
pub const STREAM: StreamId = StreamId::new(0, 3);
pub const EVENT: EventId = EventId::new(0, 4);
const CODE: CodeId = CodeId::new(0, 5);
const FUNCTION: FunctionId = FunctionId::new(0, 6);
const EXEC: GraphExecId = GraphExecId::new(0, 7);

pub const CREATE_CONTEXT: CreateContext =
    CreateContext { id: CONTEXT, legacy_stream: LEGACY, device: 0, kind: ContextKind::Primary };

const PTX: &str = ".version 8.0\n.target sm_90\n.address_size 64\n.global .u32 seen;\n\
    .visible .entry mark(.param .u64 word) { .reg .b64 a; ld.param.u64 a, [word]; st.global.u32 [a], 7; }\n\0";

#[derive(Clone)]
pub struct Call {
    message: Vec<u8>,
    payload: Vec<u8>,
}

impl Call {
    /// Appends bytes to the request's fields.
    pub fn with_fields(mut self, fields: &[u8]) -> Call {
        self.message.extend(fields);
        self
    }
}

pub fn encoded(value: &impl serde::Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::encode(value, &mut bytes);
    bytes
}

fn route(context: Option<ContextId>, stream: Option<StreamId>) -> Route {
    Route { context, stream, wants_reply: true, ..Route::default() }
}

pub fn routed(route: Route, request: impl Into<Request>, payload: &[u8]) -> Call {
    Call { message: encoded(&OutgoingCall { route, request: &request.into() }), payload: payload.into() }
}

/// A call that wants a reply.
pub fn call(stream: Option<StreamId>, request: impl Into<Request>, payload: &[u8]) -> Call {
    let request = request.into();
    let in_context = !matches!(request, Request::Hello(_) | Request::CreateContext(_) | Request::EndPatchRound(_));
    routed(route(in_context.then_some(CONTEXT), stream), request, payload)
}

pub fn piece(piece: Piece, payload: &[u8]) -> Call {
    Call { message: encoded(&OutgoingPiece(piece)), payload: payload.into() }
}

pub fn driver(opcode: Opcode) -> Forwarded {
    Forwarded { opcode }
}

pub struct Session {
    pub link: Link,
    tickets: u64,
}

impl Session {
    pub fn open(address: &str) -> Session {
        let (open, mut sockets) = (Open { gpus: vec![0], ..Open::default() }, Vec::new());
        let mut connection = outboard_pool::Connection::open(&address.parse().unwrap()).unwrap();
        let ticket = connection.ask_within(&open, PATIENCE, &mut sockets).unwrap().credentials.0;
        let link = match connection.address() {
            Address::Tls { endpoint, .. } => {
                Link::tls_client(endpoint, &serde_json::from_value(ticket).unwrap(), PATIENCE).unwrap()
            }
            _ => Link::shared_memory_client(sockets.pop().unwrap(), PATIENCE).unwrap(),
        };
        Session { link, tickets: 0 }
    }

    /// Makes a call, and gives its result.
    pub fn make(&mut self, stream: Option<StreamId>, request: impl Into<Request>, payload: &[u8]) -> Option<CUresult> {
        self.send(&call(stream, request, payload));
        self.reply(PATIENCE).map(|(result, _)| result)
    }

    /// Returns the ticket of the last call so far.
    pub fn send(&mut self, Call { message, payload }: &Call) -> Ticket {
        self.tickets += u64::from(!matches!(ClientMessage::decode(message), Ok(ClientMessage::Piece(_))));
        let _ = self.link.writer.send(&[&(message.len() as u32).to_le_bytes(), message, payload]);
        Ticket(self.tickets)
    }

    /// The next notice and its payload, unless the session ends or the deadline passes first.
    pub fn notice(&mut self, deadline: Instant) -> Option<(Notice, Vec<u8>)> {
        while Instant::now() < deadline {
            let Some(frame) = self.link.reader.try_next().ok()? else {
                self.link.handle.sleep(Some(Duration::from_millis(100)));
                continue;
            };
            let mut message = Vec::new();
            let payload_at =
                frame::read_message(frame.len_bytes(), |at, out| frame.read(at, out), &mut message).unwrap();
            let mut payload = vec![0; frame.len_bytes() - payload_at];
            frame.read(payload_at, &mut payload);
            return Some((frame::decode(&mut &message[..]).expect("a worker's notices are well formed"), payload));
        }
        None
    }

    /// The result of the last call and its answer, unless the session ends or patience runs out first.
    pub fn reply(&mut self, patience: Duration) -> Option<(CUresult, Vec<u8>)> {
        let deadline = Instant::now() + patience;
        loop {
            if let (Notice::Reply { ticket, result }, answer) = self.notice(deadline)?
                && ticket == Ticket(self.tickets)
            {
                return Some((result, answer));
            }
        }
    }

    /// Makes honest calls, which must all succeed. Returns them, and the numbers that mean something after them.
    pub fn set_up(&mut self) -> (Vec<Call>, Vec<u64>) {
        let pages = if self.link.shared_file.is_some() { PinnedPages::Shared } else { PinnedPages::Mirrored };
        let mut made = Vec::new();
        let mut make = |stream, request: Request, payload: &[u8]| {
            let (name, call) = (request.name(), call(stream, request, payload));
            self.send(&call);
            made.push(call);
            let (result, answer) = self.reply(PATIENCE).unwrap_or_else(|| panic!("no answer to {name}"));
            assert_eq!(result, CUDA_SUCCESS, "{name}");
            answer
        };
        let (device, host) = (Side::linear(MemoryRef::Device(DEVICE)), Side::linear(MemoryRef::Host(HOST)));
        let rows = |side| Side { pitch_bytes: 64, layer_rows: 4, ..side };
        let config = LaunchConfig { grid: [1; 3], block: [1; 3], shared_bytes: 0, attributes: Vec::new() };
        let launch = Launch { function: FUNCTION, config, param_form: ParamForm::List };
        let copy = Transfer { from: rows(device), to: rows(host), extent: [16, 2, 2] };

        make(None, Hello { session: 0, base: DEVICE, device_bytes: RANGE_BYTES, host_bytes: RANGE_BYTES }.into(), &[]);
        make(None, CREATE_CONTEXT.into(), &[]);
        make(None, CreateStream { id: STREAM, flags: 1, priority: 0 }.into(), &[]);
        make(None, driver(Opcode::cuEventCreate).into(), &[&EVENT.bits().to_le_bytes()[..], &[0; 4]].concat());
        make(None, AskCredit { device: 0, need_bytes: 2 * CHUNK_BYTES, want_bytes: 4 * CHUNK_BYTES }.into(), &[]);
        make(None, CreateChunks { device: 0, address: DEVICE, chunk_bytes: CHUNK_BYTES, count: 2 }.into(), &[]);
        make(None, Pin { address: HOST, len_bytes: CHUNK_BYTES, pages }.into(), &[]);
        make(
            None,
            Pin { address: HOST + CHUNK_BYTES, len_bytes: CHUNK_BYTES, pages: PinnedPages::Mirrored }.into(),
            &[],
        );
        let private = HOST + 2 * CHUNK_BYTES;
        make(None, Pin { address: private, len_bytes: 8192, pages: PinnedPages::Private }.into(), &[]);
        make(None, MirrorPart { pinned: private, part: private + 4096..private + 8192 }.into(), &[]);
        for id in [PeerId(1), PeerId(2)] {
            make(None, OpenPeer { id, role: PeerRole::Receiver, used_by: PeerUse::Copies }.into(), &[]);
            make(None, PassMessage { id, memory: private..private + 4096 }.into(), &[]);
        }
        make(None, ClosePeer { id: PeerId(2) }.into(), &[]);
        make(None, LoadCode { id: CODE, kind: CodeKind::Module, options: Default::default() }.into(), PTX.as_bytes());
        make(None, FindFunction { code: CODE, name: c"mark".into(), id: FUNCTION }.into(), &[]);
        make(None, FindGlobal { code: CODE, name: c"seen".into(), lookup: VariableLookup::Any }.into(), &[]);
        make(Some(STREAM), Upload { to: device, extent: [64, 1, 1], timing: UploadTiming::InOrder }.into(), &[5; 64]);
        make(Some(STREAM), launch.clone().into(), &DEVICE.to_le_bytes());
        make(Some(STREAM), CopyMemory { transfer: copy }.into(), &[]);
        make(Some(STREAM), RecordEvent { event: EVENT, flags: 0, is_fence: true }.into(), &[]);
        make(Some(LEGACY), Download { from: device, extent: [64, 1, 1] }.into(), &[]);
        let created = make(None, driver(Opcode::cuGraphCreate).into(), &[0; 4]);
        let graph = GraphId::from_bits(u64::from_le_bytes(created.try_into().unwrap())).unwrap();
        let mut nodes = Vec::new();
        let kernel = NodeParams::Kernel { launch, params: DEVICE.to_le_bytes().into() };
        for params in [kernel, NodeParams::Copy { copy, context: Some(CONTEXT) }] {
            let dependencies = Edges { nodes: nodes.clone(), data: Vec::new() };
            let answer = make(None, AddNode { graph, dependencies, params: params.into() }.into(), &[]);
            nodes.push(frame::decode::<AddedNode>(&mut &answer[..]).unwrap().node);
        }
        make(None, ListNodes { which: NodeList::Edges(graph) }.into(), &[]);
        make(None, Instantiate { id: EXEC, graph, flags: 0 }.into(), &[]);
        make(Some(STREAM), driver(Opcode::cuGraphLaunch).into(), &EXEC.bits().to_le_bytes());

        // These get no reply. The payload is an LZ4 block of four literals.
        made.push(piece(Piece::Compressed { len_bytes: 4, keep_in_cache: true }, b"\x40abcd"));
        made.push(call(None, PatchMirror { address: HOST + CHUNK_BYTES }, &[]));

        let objects: [AnyId; _] = [
            CONTEXT.into(),
            LEGACY.into(),
            STREAM.into(),
            EVENT.into(),
            CODE.into(),
            FUNCTION.into(),
            EXEC.into(),
            graph.into(),
        ];
        let ids = objects.into_iter().chain(nodes.into_iter().map(AnyId::from)).map(AnyId::bits);
        let unused = (1..=Kind::OrderingRule as u64).map(|kind| 99 << 17 | kind << 4);
        let addresses = [DEVICE, DEVICE + 2 * CHUNK_BYTES - 1, DEVICE + 2 * CHUNK_BYTES, HOST, HOST + CHUNK_BYTES];
        (made, ids.chain(addresses).collect::<Vec<_>>().repeat(3).into_iter().chain(unused).collect())
    }
}

fn number(dice: &mut Dice, known: &[u64]) -> u64 {
    match dice.below(4) {
        0 => *dice.pick(known),
        1 => *dice.pick(&EDGES),
        _ => dice.below(3) as u64,
    }
}

/// Whether a worker can read the whole message.
fn is_known(message: &[u8]) -> bool {
    !matches!(ClientMessage::decode(message), Err(_) | Ok(ClientMessage::Call { request: Request::Unknown(_), .. }))
}

/// A call that decodes, so that it gets as far as the code that makes it. Nearly all of a message is varints.
fn hostile(dice: &mut Dice, honest: &[Call], known: &[u64]) -> Call {
    let (way, tag, any_stream) = (dice.below(3), dice.below(100), *dice.pick(&[None, Some(STREAM), Some(LEGACY)]));
    for _ in 0..200 {
        let mut payload = Vec::new();
        for _ in 0..*dice.pick(&[0, 1, 4, 24]) {
            let value = number(dice, known);
            payload.extend(&value.to_le_bytes()[..if value >> 6 == 0 { *dice.pick(&[4, 8]) } else { 8 }]);
        }
        let made = match (way, dice.pick(CALLS).opcode) {
            (0, Some(opcode)) => call(any_stream, driver(opcode), &payload),
            (0, None) => continue,
            (1, _) => {
                let without_fields = UnknownRequest { tag: Tag(tag as u16), is_fence: false, is_urgent: false };
                let mut made = call(any_stream, Request::Unknown(without_fields), &payload);
                for _ in 0..60 {
                    if !is_known(&made.message) {
                        made.message.extend(encoded(&number(dice, known)));
                    }
                }
                made
            }
            _ => {
                let Call { message, payload } = dice.pick(honest);
                let mut fields = Vec::from_iter(message.split_inclusive(|byte| byte & 0x80 == 0).map(Vec::from));
                for _ in 0..=dice.below(2) {
                    let at = dice.below(fields.len());
                    fields[at] = encoded(&number(dice, known));
                }
                Call {
                    message: fields.concat(),
                    payload: if dice.below(4) == 0 { dice.mutate(payload, &[]) } else { payload.clone() },
                }
            }
        };
        if is_known(&made.message) {
            return made;
        }
    }
    hostile(dice, honest, known)
}

#[test]
fn a_patch_is_refused_or_stays_within_its_mirror() {
    let memory = || &*Vec::leak(Vec::from_iter((0..1024).map(|_| AtomicU64::new(0))));
    let (source, target) = (memory(), memory());
    let (mut sender, mut receiver) = (ShadowCopy::new(&source[..512]), ShadowCopy::new(&target[..512]));
    for (word, value) in [(0, 1), (1, u64::MAX), (70, 0xff00), (511, 9)] {
        source[word].store(value, Relaxed);
    }
    sender.collect_all();
    let patch = sender.take_patch().unwrap();
    fuzz(20_000, &[patch], &[], |patch| receiver.apply(patch).is_ok());
    assert!(target[512..].iter().all(|word| word.load(Relaxed) == 0));
}

#[test]
fn hostile_calls_end_at_most_their_own_session() {
    let world = World::new();
    // So that a worker which believes a length fails, and does not take the machine's memory.
    let limited = "ulimit -d 2000000 && exec \"$0\" serve --simulate 1 --gpu-memory 256M --listen 127.0.0.1:0 \"$@\"";
    let server = world.started("s", world.command("sh").args(["-c", limited, OUTBOARD]));
    let mut bystander = Bystander::on(&world, &server);
    let (mut answered, mut crashes) = (0, Vec::new());
    for (case, mut dice) in Dice::for_cases(SESSIONS).enumerate() {
        let (log_start, mut session) = (server.process.errors().len(), Session::open(&server.unix));
        let (honest, known) = session.set_up();
        let mut last = None;
        // An urgent call is answered even while others are parked, so it shows that the worker has lived through one.
        let survived = (0..CALLS_PER_SESSION).take_while(|_| {
            session.send(last.insert(hostile(&mut dice, &honest, &known)));
            session.send(&call(None, EndPatchRound { round: PatchRound(0) }, &[]));
            session.reply(BUSY).is_some()
        });
        answered += survived.count();
        let Call { message, payload } = dice.pick(&honest);
        let garbage = dice.mutate(&[&(message.len() as u32).to_le_bytes()[..], message, payload].concat(), &[]);
        let _ = session.link.writer.send(&[&garbage]);
        session.link.handle.close(Duration::ZERO);
        drop(session);

        bystander.check();
        eventually("the session ends", || server.process.errors()[log_start..].contains(" ended"));
        let log = &server.process.errors()[log_start..];
        let request = ClientMessage::decode(&last.unwrap().message);
        if log.contains("still in a call") {
            println!("case {case} was stuck after {request:?}");
        } else if log.contains("panicked") || log.contains("its worker") {
            crashes.push(format!("case {case}, after {request:?}:\n{log}"));
        }
    }
    println!("{answered} hostile calls were survived");
    assert!(answered > SESSIONS as usize * CALLS_PER_SESSION / 4, "sessions end too soon to test much");
    eventually("only the bystander is left", || server.sessions().len() == 1);
    assert!(crashes.is_empty(), "{} workers crashed:\n{}", crashes.len(), crashes.join("\n"));
}
