//! A session's calls, decoded and made by the real worker on the simulator. Each session sets up some objects and then
//! sends calls that no honest client would. That may end the session, and nothing else.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use outboard_abi::cuda::*;
use outboard_abi::table::CALLS;
use outboard_link::{Address, Link};
use outboard_protocol::calls::shadow::ShadowCopy;
use outboard_protocol::calls::{
    ContextKind, Edges, Id, Kind, Launch, NodeList, NodeParams, Notice, Place, Request, Route, Side, Transfer, frame,
};
use outboard_protocol::control::Open;

use crate::connections::Bystander;
use crate::mutate::{Dice, EDGES, fuzz};
use crate::world::*;

const SESSIONS: u64 = 100;
const CALLS_PER_SESSION: usize = 60;
/// A worker that is busy for longer, as with a vast fill, harms only its own client. The session is then closed.
const BUSY: Duration = Duration::from_secs(5);

const DEVICE: u64 = 0x2000_0000_0000;
const RANGE_BYTES: u64 = 64 << 20;
const HOST: u64 = DEVICE + RANGE_BYTES;
const CHUNK_BYTES: u64 = 2 << 20;
pub const CONTEXT: Id = Id::new(Kind::Context, 0, 1);
pub const LEGACY: Id = Id::new(Kind::Stream, 0, 2);
pub const STREAM: Id = Id::new(Kind::Stream, 0, 3);
pub const EVENT: Id = Id::new(Kind::Event, 0, 4);
const CODE: Id = Id::new(Kind::Code, 0, 5);
const FUNCTION: Id = Id::new(Kind::Function, 0, 6);
const EXEC: Id = Id::new(Kind::GraphExec, 0, 7);

const PTX: &str = ".version 8.0\n.target sm_90\n.address_size 64\n.global .u32 seen;\n\
    .visible .entry mark(.param .u64 word) { .reg .b64 a; ld.param.u64 a, [word]; st.global.u32 [a], 7; }\n\0";

#[derive(Clone)]
pub struct Call {
    message: Vec<u8>,
    bulk: Vec<u8>,
}

fn encoded(value: &impl serde::Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::encode(value, &mut bytes);
    bytes
}

fn route(context: Id, stream: Id) -> Route {
    Route { context, stream, reply: true, ..Route::default() }
}

pub fn call(stream: Id, request: Request, bulk: &[u8]) -> Call {
    let in_context =
        !matches!(request, Request::Hello { .. } | Request::CreateContext { .. } | Request::Stepped { .. });
    Call { message: encoded(&(route(if in_context { CONTEXT } else { Id::NONE }, stream), request)), bulk: bulk.into() }
}

pub fn driver(name: &str) -> Request {
    Request::Driver { opcode: CALLS.iter().find(|call| call.name == name).unwrap().opcode.unwrap() }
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
    pub fn make(&mut self, stream: Id, request: Request, bulk: &[u8]) -> Option<CUresult> {
        self.send(&call(stream, request, bulk));
        self.reply(PATIENCE).map(|(result, _)| result)
    }

    pub fn send(&mut self, Call { message, bulk }: &Call) {
        self.tickets +=
            u64::from(!matches!(frame::decode::<(Route, _)>(&mut &message[..]), Ok((_, Request::Piece(_)))));
        let _ = self.link.writer.send(&[&(message.len() as u32).to_le_bytes(), message, bulk]);
    }

    /// The result of the last call and its answer, unless the session ends or patience runs out first.
    pub fn reply(&mut self, patience: Duration) -> Option<(CUresult, Vec<u8>)> {
        let start = Instant::now();
        while start.elapsed() < patience {
            let Some(frame) = self.link.reader.try_next().ok()? else {
                self.link.handle.sleep(Some(Duration::from_millis(100)));
                continue;
            };
            let opened = frame::open(frame.len_bytes(), |at, out| frame.read(at, out), &mut Vec::new());
            if let (Notice::Reply { ticket, result }, bulk_at) = opened.expect("a worker's notices are well formed")
                && ticket == self.tickets
            {
                let mut answer = vec![0; frame.len_bytes() - bulk_at];
                frame.read(bulk_at, &mut answer);
                return Some((result, answer));
            }
        }
        None
    }

    /// Makes honest calls, which must all succeed. Returns them, and the numbers that mean something after them.
    pub fn set_up(&mut self) -> (Vec<Call>, Vec<u64>) {
        use Request::*;
        let (mut made, remote) = (Vec::new(), self.link.shared_file.is_none());
        let mut make = |stream, request: Request, bulk: &[u8]| {
            let (name, call) = (request.name(), call(stream, request, bulk));
            self.send(&call);
            made.push(call);
            let (result, answer) = self.reply(PATIENCE).unwrap_or_else(|| panic!("no answer to {name}"));
            assert_eq!(result, CUDA_SUCCESS, "{name}");
            answer
        };
        let none = Id::NONE;
        let (device, host) = (Side::linear(Place::Device(DEVICE)), Side::linear(Place::Host(HOST)));
        let rows = |side| Side { pitch_bytes: 64, layer_rows: 4, ..side };
        let launch = self::Launch { function: FUNCTION, grid: [1; 3], block: [1; 3], ..Default::default() };
        let copy = Transfer { from: rows(device), to: rows(host), extent: [16, 2, 2] };

        make(none, Hello { session: 0, base: DEVICE, device_bytes: RANGE_BYTES, host_bytes: RANGE_BYTES }, &[]);
        make(none, CreateContext { id: CONTEXT, legacy_stream: LEGACY, device: 0, kind: ContextKind::Primary }, &[]);
        make(none, CreateStream { id: STREAM, flags: 1, priority: 0 }, &[]);
        make(none, driver("cuEventCreate"), &[&EVENT.0.to_le_bytes()[..], &[0; 4]].concat());
        make(none, AskCredit { device: 0, need_bytes: 2 * CHUNK_BYTES, want_bytes: 4 * CHUNK_BYTES }, &[]);
        make(none, Back { device: 0, address: DEVICE, chunk_bytes: CHUNK_BYTES, count: 2 }, &[]);
        make(none, Pin { address: HOST, len_bytes: CHUNK_BYTES, mirror: remote }, &[]);
        make(none, Pin { address: HOST + CHUNK_BYTES, len_bytes: CHUNK_BYTES, mirror: true }, &[]);
        make(none, LoadCode { id: CODE, library: false, options: Default::default() }, PTX.as_bytes());
        make(none, FindFunction { code: CODE, name: c"mark".into(), id: FUNCTION }, &[]);
        make(none, FindGlobal { code: CODE, name: c"seen".into(), managed: false }, &[]);
        make(STREAM, Upload { to: device, extent: [64, 1, 1], held: false }, &[5; 64]);
        make(STREAM, Launch(launch.clone()), &DEVICE.to_le_bytes());
        make(STREAM, Copy(copy), &[]);
        make(STREAM, RecordEvent { event: EVENT, flags: 0, fence: true }, &[]);
        make(LEGACY, Download { from: device, extent: [64, 1, 1] }, &[]);
        let graph = Id(u64::from_le_bytes(make(none, driver("cuGraphCreate"), &[0; 4]).try_into().unwrap()));
        let mut nodes = Vec::new();
        let kernel = NodeParams::Kernel { launch, params: DEVICE.to_le_bytes().into() };
        for params in [kernel, NodeParams::Copy { copy, context: CONTEXT }] {
            let edges = Edges { nodes: nodes.clone(), data: Vec::new() };
            let answer = make(none, AddNode { graph, edges, params: params.into() }, &[]);
            nodes.push(frame::decode(&mut &answer[..]).unwrap());
        }
        make(none, ListNodes { of: graph, which: NodeList::Edges }, &[]);
        make(none, Instantiate { id: EXEC, graph, flags: 0 }, &[]);
        make(STREAM, driver("cuGraphLaunch"), &EXEC.0.to_le_bytes());

        // These get no reply. The bulk is an LZ4 block of four literals.
        made.push(call(none, Piece(outboard_protocol::calls::Piece::Packed { len_bytes: 4, keep: true }), b"\x40abcd"));
        made.push(call(none, Patch { address: HOST + CHUNK_BYTES }, &[]));

        let ids = [CONTEXT, LEGACY, STREAM, EVENT, CODE, FUNCTION, EXEC, graph].into_iter().chain(nodes).map(|id| id.0);
        let unused = (1..=Kind::Rule as u64).map(|kind| 99 << 17 | kind << 4);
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

/// A call that decodes, so that it gets as far as the code that makes it. Nearly all of a message is varints.
fn hostile(dice: &mut Dice, honest: &[Call], known: &[u64]) -> Call {
    let (way, opcode, any_stream) = (dice.below(3), dice.below(100), *dice.pick(&[Id::NONE, STREAM, LEGACY]));
    let route_bytes = |stream| encoded(&route(CONTEXT, stream));
    for _ in 0..200 {
        let mut bulk = Vec::new();
        for _ in 0..*dice.pick(&[0, 1, 4, 24]) {
            let value = number(dice, known);
            bulk.extend(&value.to_le_bytes()[..if value >> 6 == 0 { *dice.pick(&[4, 8]) } else { 8 }]);
        }
        let made = match (way, dice.pick(CALLS).opcode) {
            (0, Some(opcode)) => call(any_stream, Request::Driver { opcode }, &bulk),
            (0, None) => continue,
            (1, _) => {
                let fields = (0..60).flat_map(|_| encoded(&number(dice, known)));
                Call {
                    message: route_bytes(any_stream).into_iter().chain([opcode as u8]).chain(fields).collect(),
                    bulk,
                }
            }
            _ => {
                let Call { message, bulk } = dice.pick(honest);
                let mut fields = Vec::from_iter(message.split_inclusive(|byte| byte & 0x80 == 0).map(Vec::from));
                for _ in 0..=dice.below(2) {
                    let at = dice.below(fields.len());
                    fields[at] = encoded(&number(dice, known));
                }
                Call {
                    message: fields.concat(),
                    bulk: if dice.below(4) == 0 { dice.mutate(bulk, &[]) } else { bulk.clone() },
                }
            }
        };
        if frame::decode::<(Route, Request)>(&mut &made.message[..]).is_ok() {
            return made;
        }
    }
    hostile(dice, honest, known)
}

#[test]
fn a_patch_is_refused_or_stays_within_its_mirror() {
    let memory = || &*Vec::leak(Vec::from_iter((0..1024).map(|_| AtomicU64::new(0))));
    let (source, target, mut patch) = (memory(), memory(), Vec::new());
    let (mut sender, mut receiver) = (ShadowCopy::new(&source[..512]), ShadowCopy::new(&target[..512]));
    for (word, value) in [(0, 1), (1, u64::MAX), (70, 0xff00), (511, 9)] {
        source[word].store(value, Relaxed);
    }
    sender.pieces().for_each(|words| sender.diff(words, &mut patch));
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
            session.send(&call(Id::NONE, Request::Stepped { step: 0 }, &[]));
            session.reply(BUSY).is_some()
        });
        answered += survived.count();
        let Call { message, bulk } = dice.pick(&honest);
        let garbage = dice.mutate(&[&(message.len() as u32).to_le_bytes()[..], message, bulk].concat(), &[]);
        let _ = session.link.writer.send(&[&garbage]);
        session.link.handle.close(Duration::ZERO);
        drop(session);

        bystander.check();
        eventually("the session ends", || server.process.errors()[log_start..].contains(" ended"));
        let log = &server.process.errors()[log_start..];
        let request = frame::decode::<(Route, Request)>(&mut &last.unwrap().message[..]);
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
