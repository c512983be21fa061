//! The four sides of a ring, with real threads and no sockets, so that Miri can look for data races.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::memory::PREFIX_BYTES;
use super::*;

const CAPACITY: usize = 4 << 20;
/// Two frames and a whole number of segments fill a ring, so that nothing passes its end, which Miri cannot map.
const FRAME_BYTES: usize = CAPACITY / 2 - PREFIX_BYTES;
const SEGMENT_BYTES: u64 = 512 << 10;

fn deadline() -> Option<Instant> {
    Some(Instant::now() + Duration::from_secs(600))
}

fn push_waiting(producer: &mut Producer, frame: &[u8]) {
    let ring = producer.ring().clone();
    ring.room_event().wait(deadline(), || {
        producer.refresh_room().unwrap();
        producer.has_room(frame.len())
    });
    let (head, tail) = frame.split_at(frame.len() / 3);
    producer.push(&[head, tail]).unwrap();
}

fn pop_waiting(consumer: &mut Consumer) -> Vec<u8> {
    let ring = consumer.ring().clone();
    ring.frames_event().wait(deadline(), || ring.has_frames());
    consumer.refresh_frames(u64::MAX).unwrap();
    let mut frame = vec![0; consumer.peek().unwrap().unwrap()];
    consumer.read(0, &mut frame);
    consumer.pop();
    ring.room_event().wake();
    frame
}

#[test]
fn frames_pass_through_both_rings_while_two_threads_carry_the_segments() {
    const FRAMES: u8 = 5;
    let (send_buffer, mut producer) = SendBuffer::with_producer(CAPACITY).unwrap();
    let (receive_buffer, mut consumer) = ReceiveBuffer::with_consumer(CAPACITY).unwrap();
    let outbound = producer.ring().clone();
    let inbound = consumer.ring().clone();
    let buffers = Mutex::new((send_buffer, receive_buffer));

    let carry_every_other_segment = |first: u64| {
        let stream_bytes = u64::from(FRAMES) * CAPACITY as u64 / 2;
        let deadline = deadline();
        for start in (first * SEGMENT_BYTES..stream_bytes).step_by(2 * SEGMENT_BYTES as usize) {
            let range = start..start + SEGMENT_BYTES;
            while outbound.written() < range.end || buffers.lock().unwrap().1.window_end() < range.end {
                assert!(Some(Instant::now()) < deadline, "the test hangs");
                std::thread::yield_now();
            }
            let from = buffers.lock().unwrap().0.lend(range.clone()).unwrap();
            let mut to = buffers.lock().unwrap().1.reserve(range).unwrap();
            to.bytes_mut().copy_from_slice(from.bytes());

            let (send_buffer, receive_buffer) = &mut *buffers.lock().unwrap();
            receive_buffer.complete(to).unwrap();
            send_buffer.acknowledge(receive_buffer.received());
            send_buffer.give_back(from);
            inbound.frames_event().wake();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| carry_every_other_segment(0));
        scope.spawn(|| carry_every_other_segment(1));
        scope.spawn(|| {
            for value in 1..=FRAMES {
                push_waiting(&mut producer, &vec![value; FRAME_BYTES]);
            }
        });
        for value in 1..=FRAMES {
            assert!(pop_waiting(&mut consumer) == vec![value; FRAME_BYTES]);
        }
    });
}

#[test]
fn bytes_that_are_acknowledged_too_early_are_not_overwritten_while_they_are_lent() {
    let (mut buffer, mut producer) = SendBuffer::with_producer(CAPACITY).unwrap();
    let frame = vec![1; FRAME_BYTES];
    producer.push(&[&frame]).unwrap();
    producer.push(&[&frame]).unwrap();
    let segment = buffer.lend(8..16).unwrap();

    buffer.acknowledge(u64::MAX);
    producer.refresh_room().unwrap();
    assert_eq!(producer.push(&[&[2; 8]]), Err(PushError::NoRoom { len_bytes: 8 }));
    assert_eq!(segment.bytes(), [1; 8]);

    buffer.give_back(segment);
    producer.refresh_room().unwrap();
    producer.push(&[&frame]).unwrap();
}

#[test]
fn only_what_a_side_owns_is_lent() {
    let too_long = CONTIGUOUS_BYTES as u64 + 1;
    let (mut send_buffer, mut producer) = SendBuffer::with_producer(CAPACITY).unwrap();
    let frame = vec![1; FRAME_BYTES];
    producer.push(&[&frame]).unwrap();
    producer.push(&[&frame[8..]]).unwrap();
    send_buffer.acknowledge(8);
    let written = producer.ring().written();
    for (start, end) in [(0, 16), (written - 8, written + 1), (32, 16), (8, 8 + too_long)] {
        assert!(send_buffer.lend(start..end).is_none(), "{start}..{end}");
    }

    let (mut receive_buffer, _consumer) = ReceiveBuffer::with_consumer(CAPACITY).unwrap();
    let _reserved = receive_buffer.reserve(64..128).unwrap();
    let window_end = receive_buffer.window_end();
    for (start, end) in [(8, 8), (32, 16), (0, 65), (window_end - 8, window_end + 1), (128, 128 + too_long)] {
        assert!(receive_buffer.reserve(start..end).is_err(), "{start}..{end}");
    }
}

#[test]
fn frames_before_one_of_impossible_length_are_delivered() {
    let (mut buffer, mut consumer) = ReceiveBuffer::with_consumer(CAPACITY).unwrap();
    let mut segment = buffer.reserve(0..24).unwrap();
    segment.bytes_mut().copy_from_slice(&[3u64.to_le_bytes(), *b"abc\0\0\0\0\0", u64::MAX.to_le_bytes()].concat());
    assert_eq!(buffer.complete(segment), Err(Violation::FRAME_LENGTH));
    assert_eq!(pop_waiting(&mut consumer), b"abc");
    assert!(!consumer.ring().has_frames());
}
