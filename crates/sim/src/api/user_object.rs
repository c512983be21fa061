//! User objects: a destructor that runs once no caller, graph, executable graph or launch holds the object.

use super::*;
use crate::graph::UserObject;

/// The handle stays good for as long as anything holds the object.
fn find(state: &State, object: CUuserObject, count: c_uint) -> Result<Arc<UserObject>> {
    valid((1..=c_int::MAX as c_uint).contains(&count))?;
    state.user_objects.get(object.addr()).ok().and_then(std::sync::Weak::upgrade).ok_or(CUDA_ERROR_INVALID_VALUE)
}

pub unsafe fn cuUserObjectCreate(
    out: *mut CUuserObject,
    data: *mut c_void,
    destructor: CUhostFn,
    count: c_uint,
    flags: c_uint,
) -> Result {
    let mut state = enter()?;
    valid(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC && (1..=c_int::MAX as c_uint).contains(&count) && !out.is_null())?;
    let object = Arc::new(UserObject(super::stream::host(destructor, data)?));
    state.user_objects.0.retain(|_, other| other.strong_count() > 0);
    let handle = state.user_objects.add(Arc::downgrade(&object));
    state.held_by_caller.retain(handle, object, count);
    put(out, handle as CUuserObject)
}

pub unsafe fn cuUserObjectRetain(object: CUuserObject, count: c_uint) -> Result {
    let mut state = enter()?;
    find(&state, object, count).map(|found| state.held_by_caller.retain(object.addr(), found, count))
}

pub unsafe fn cuUserObjectRelease(object: CUuserObject, count: c_uint) -> Result {
    enter()?.held_by_caller.release(object.addr(), count)
}

pub unsafe fn cuGraphRetainUserObject(graph: CUgraph, object: CUuserObject, count: c_uint, flags: c_uint) -> Result {
    let mut state = enter()?;
    let found = find(&state, object, count)?;
    state.graph(graph.addr()).and(valid(flags <= CU_GRAPH_USER_OBJECT_MOVE))?;
    if flags == CU_GRAPH_USER_OBJECT_MOVE {
        state.held_by_caller.release(object.addr(), count)?;
    }
    state.graph(graph.addr()).map(|graph| graph.objects.retain(object.addr(), found, count))
}

pub unsafe fn cuGraphReleaseUserObject(graph: CUgraph, object: CUuserObject, count: c_uint) -> Result {
    enter()?.graph(graph.addr())?.objects.release(object.addr(), count)
}
