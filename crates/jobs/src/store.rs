//! Reading and writing the records of jobs: one SQLite file, and a folder of logs for each job.
//!
//! Each change is committed as it happens, so it outlives a killed process.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use outboard_base::{files, folders};
use rusqlite::{Connection, OptionalExtension, Row, Transaction, TransactionBehavior, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::database;
use crate::folder::{Claim, JobFolder};
use crate::ids::{JobId, TaskNumber};
use crate::inputs::Input;
use crate::logs::TaskLogs;
use crate::records::{
    Counts, EarlierTask, Gpu, Job, JobKind, Outcome, Setup, Spec, State, Task, TaskInput, TaskList, now,
};
use crate::stamp::Stamp;
use crate::words::{pack, unpack};

/// One user's records.
pub struct Store {
    folder: PathBuf,
    database: Connection,
}

impl Store {
    /// Opens this user's records.
    pub fn open_default() -> Result<Store> {
        match std::env::var_os("OUTBOARD_JOBS_DIR").filter(|folder| !folder.is_empty()) {
            Some(folder) => Store::open(&std::path::absolute(folder)?),
            None => Store::open(&folders::state()?.join("jobs")),
        }
    }

    /// Opens the records in `folder`, and makes them if there are none.
    pub fn open(folder: &Path) -> Result<Store> {
        let path = folder.join("jobs.sqlite");
        let open_database = || -> Result<Connection> {
            files::create_private_dir(folder)?;
            // SQLite fails instead of waiting if two processes change a file's journal mode at once.
            let _lock = files::lock(&folder.join("open.lock"))?;
            database::open(&path)
        };
        let database = open_database().with_context(|| {
            format!("cannot use the records in {} (OUTBOARD_JOBS_DIR names another folder)", path.display())
        })?;
        Ok(Store { folder: folder.into(), database })
    }

    /// Returns the folder of the records.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Names the folder of a job.
    pub fn job_folder(&self, job: JobId) -> JobFolder {
        JobFolder::new(&self.folder, job)
    }

    /// Names the logs of a task.
    pub fn logs(&self, job: JobId, task: TaskNumber) -> TaskLogs {
        TaskLogs::new(&self.folder, job, task)
    }

    /// Makes a job with no tasks, and claims it.
    pub fn create(&self, spec: &Spec) -> Result<Claim> {
        let sql = "INSERT INTO jobs (kind, command, marker, columns, folder, inputs_hash, created)
                   VALUES (?, ?, ?, ?, ?, '', ?)";
        let columns = json_unless_empty(&spec.columns)?;
        let folder = spec.folder.as_os_str().as_bytes();
        self.database
            .execute(sql, params![spec.kind.name(), pack(&spec.command), spec.marker, columns, folder, now()])?;
        self.claim(JobId(self.database.last_insert_rowid().try_into()?))
    }

    /// Takes the right to run a job. Tasks that its last command left as running become pending.
    pub fn claim(&self, job: JobId) -> Result<Claim> {
        let claim = self.job_folder(job).claim()?;
        self.database.execute("UPDATE tasks SET state = 'pending' WHERE job = ? AND state = 'running'", [job])?;
        Ok(claim)
    }

    /// Finds the last job with this command and these inputs, or else the last with this command.
    pub fn find(&self, spec: &Spec, inputs: &[Input]) -> Result<Option<JobId>> {
        let sql = "SELECT id FROM jobs WHERE kind = ? AND command = ? AND marker IS ? AND folder = ?
                   ORDER BY inputs_hash = ? DESC, id DESC LIMIT 1";
        let folder = spec.folder.as_os_str().as_bytes();
        let values = params![spec.kind.name(), pack(&spec.command), spec.marker, folder, hash_inputs(inputs)];
        Ok(self.database.query_row(sql, values, |row| row.get(0)).optional()?)
    }

    /// Returns how a job last ran. The setup is empty if that was not recorded.
    pub fn setup(&self, job: JobId) -> Result<Setup> {
        let sql = "SELECT options, program FROM jobs WHERE id = ?";
        let (options, program): (Option<Vec<u8>>, Option<String>) =
            self.database.query_row(sql, [job], |row| row.try_into())?;
        let program = match program {
            Some(json) => serde_json::from_str(&json)?,
            None => Default::default(),
        };
        Ok(Setup { options: unpack(&options.unwrap_or_default()), program })
    }

    /// Records how a job runs from now on.
    pub fn set_setup(&self, claim: &Claim, setup: &Setup) -> Result<()> {
        self.write(
            "UPDATE jobs SET options = ?, program = ? WHERE id = ?",
            params![pack(&setup.options), serde_json::to_string(&setup.program)?, claim.job],
        )
    }

    /// Gives each input a task, and makes those tasks pending that have not succeeded.
    ///
    /// Inputs are recognised by their values and not by their positions, so a list that was extended or reordered
    /// keeps its results.
    pub fn assign_tasks(&self, claim: &Claim, inputs: Vec<Input>) -> Result<TaskList> {
        let job = claim.job;
        let recorded = self.tasks(job)?;
        let mut last_number = recorded.last().map_or(TaskNumber(0), |task| task.number);
        // An input that is listed several times has a task for each time.
        let mut unassigned: HashMap<Input, VecDeque<(TaskNumber, State)>> = HashMap::new();
        for task in recorded {
            unassigned.entry(task.input).or_default().push_back((task.number, task.state));
        }

        let transaction = self.begin()?;
        transaction.execute("UPDATE jobs SET inputs_hash = ? WHERE id = ?", params![hash_inputs(&inputs), job])?;
        let sql = "INSERT INTO tasks (job, number, input) VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET state = 'pending'";
        let mut make_pending = self.database.prepare(sql)?;
        let mut list = TaskList::default();
        for input in inputs {
            let (number, state) = match unassigned.get_mut(&input).and_then(VecDeque::pop_front) {
                Some(known) => known,
                None => {
                    last_number.0 += 1;
                    (last_number, State::Pending)
                }
            };
            let task = TaskInput { number, input };
            if state == State::Succeeded {
                list.earlier.push(EarlierTask { task, pending_before: list.pending.len() });
            } else {
                make_pending.execute(params![job, number, pack(&task.input)])?;
                list.pending.push(task);
            }
        }
        transaction.commit()?;
        Ok(list)
    }

    /// Adds a task under the number that another store gave it.
    pub fn add_task(&self, claim: &Claim, task: &TaskInput) -> Result<()> {
        self.write(
            "INSERT INTO tasks (job, number, input) VALUES (?, ?, ?)",
            params![claim.job, task.number, pack(&task.input)],
        )
    }

    /// Sets the state of tasks that are not running. A success is stamped with the task's files as they are now.
    pub fn set_states(&self, claim: &Claim, tasks: &[TaskNumber], state: State) -> Result<()> {
        let transaction = self.begin()?;
        for &task in tasks {
            let stamp = self.stamp_json(claim.job, task, state)?;
            self.write(
                "UPDATE tasks SET state = ?, stamp = ? WHERE job = ? AND number = ?",
                params![state.name(), stamp, claim.job, task],
            )?;
        }
        Ok(transaction.commit()?)
    }

    /// Records the start of an attempt, and removes the logs of the attempt before.
    pub fn start_attempt(&self, job: JobId, task: TaskNumber, gpus: &[Gpu]) -> Result<()> {
        self.logs(job, task).remove();
        let (server, index, name) = gpu_columns(gpus.first());
        let further_gpus = json_unless_empty(gpus.get(1..).unwrap_or_default())?;
        self.write(
            "UPDATE tasks SET state = 'running', attempts = attempts + 1, server = ?, gpu = ?, gpu_name = ?,
             further_gpus = ?, started = ?, seconds = NULL, exit_status = NULL, error = NULL
             WHERE job = ? AND number = ?",
            params![server, index, name, further_gpus, now(), job, task],
        )
    }

    /// Records that what counts here as one running attempt was `attempts` on another machine, the last on `gpu`.
    pub fn set_remote_attempts(&self, job: JobId, task: TaskNumber, gpu: Option<&Gpu>, attempts: u32) -> Result<()> {
        let (server, index, name) = gpu_columns(gpu);
        self.write(
            "UPDATE tasks SET attempts = attempts - 1 + ?, server = ?, gpu = ?, gpu_name = ?
             WHERE job = ? AND number = ?",
            params![attempts, server, index, name, job, task],
        )
    }

    /// Records the end of a task's running attempt. It does nothing if no attempt is running.
    pub fn finish_attempt(&self, job: JobId, task: TaskNumber, state: State, outcome: &Outcome) -> Result<()> {
        let stamp = self.stamp_json(job, task, state)?;
        self.write(
            "UPDATE tasks SET state = ?, seconds = ?, exit_status = ?, error = ?, stamp = ?
             WHERE job = ? AND number = ? AND state = 'running'",
            params![state.name(), outcome.seconds, outcome.exit_status, outcome.error, stamp, job, task],
        )
    }

    /// Returns all jobs, the oldest first.
    pub fn jobs(&self) -> Result<Vec<Job>> {
        let mut select = self.database.prepare("SELECT id FROM jobs ORDER BY id")?;
        let ids: Vec<JobId> = select.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
        ids.into_iter().map(|id| self.job(id)).collect()
    }

    /// Returns the number of the newest job.
    pub fn last_job(&self) -> Result<Option<JobId>> {
        Ok(self.database.query_row("SELECT max(id) FROM jobs", [], |row| row.get(0))?)
    }

    /// Returns one job.
    pub fn job(&self, id: JobId) -> Result<Job> {
        let is_running = self.job_folder(id).is_running();
        let was_cancelled = self.job_folder(id).cancel_request().exists();
        let read = |row: &Row| {
            Ok(Job {
                id,
                spec: read_spec(row)?,
                created: row.get("created")?,
                is_running,
                was_cancelled,
                counts: Counts::default(),
            })
        };
        let Some(mut job) = self.database.query_row("SELECT * FROM jobs WHERE id = ?", [id], read).optional()? else {
            bail!("there is no job {id}; `outboard jobs` lists them");
        };
        let mut select = self.database.prepare("SELECT state, count(*) FROM tasks WHERE job = ? GROUP BY state")?;
        let mut rows = select.query([id])?;
        while let Some(row) = rows.next()? {
            job.counts.add(read_state(row, is_running)?, row.get(1)?);
        }
        Ok(job)
    }

    /// Returns a job's tasks, in the order of their numbers.
    pub fn tasks(&self, job: JobId) -> Result<Vec<Task>> {
        let is_running = self.job_folder(job).is_running();
        let mut select = self.database.prepare("SELECT * FROM tasks WHERE job = ? ORDER BY number")?;
        Ok(select.query_map([job], |row| read_task(row, is_running))?.collect::<Result<_, _>>()?)
    }

    /// Deletes a job's records and logs.
    pub fn remove(&self, job: JobId) -> Result<()> {
        let _claim = self.claim(job)?;
        let transaction = self.begin()?;
        transaction.execute("DELETE FROM tasks WHERE job = ?", [job])?;
        transaction.execute("DELETE FROM jobs WHERE id = ?", [job])?;
        transaction.commit()?;
        self.job_folder(job).remove()
    }

    /// Returns the stamp to store for a task that gets `state` now. Only a success has one.
    fn stamp_json(&self, job: JobId, task: TaskNumber, state: State) -> Result<Option<String>> {
        if state != State::Succeeded {
            return Ok(None);
        }
        let sql = "SELECT folder, input FROM tasks JOIN jobs ON id = job WHERE job = ? AND number = ?";
        let take = |row: &Row| Ok(Stamp::take(&self.logs(job, task), &read_folder(row)?, &read_words(row, "input")?));
        let stamp = self.database.query_row(sql, params![job, task], take)?;
        Ok(Some(serde_json::to_string(&stamp)?))
    }

    fn begin(&self) -> rusqlite::Result<Transaction<'_>> {
        Transaction::new_unchecked(&self.database, TransactionBehavior::Immediate)
    }

    fn write(&self, sql: &str, values: impl rusqlite::Params) -> Result<()> {
        let written = self.database.prepare(sql).and_then(|mut statement| statement.execute(values));
        written.with_context(|| format!("cannot write to the records in {}", self.folder.display()))?;
        Ok(())
    }
}

fn hash_inputs(inputs: &[Input]) -> String {
    let mut hasher = blake3::Hasher::new();
    for input in inputs {
        hasher.update(&input.len().to_le_bytes());
        hasher.update(&pack(input));
    }
    hasher.finalize().to_string()
}

/// Returns the values of the columns `server`, `gpu` and `gpu_name`.
fn gpu_columns(gpu: Option<&Gpu>) -> (Option<&str>, Option<u32>, Option<&str>) {
    match gpu {
        Some(gpu) => (Some(&gpu.server), Some(gpu.index), Some(&gpu.name)),
        None => (None, None, None),
    }
}

/// Returns the value of a column that holds a list in JSON, and is null for an empty one.
fn json_unless_empty(list: &[impl Serialize]) -> Result<Option<String>> {
    Ok(if list.is_empty() { None } else { Some(serde_json::to_string(list)?) })
}

/// Reads a column that [`json_unless_empty`] has filled.
fn read_list<T: DeserializeOwned>(row: &Row, column: &str) -> rusqlite::Result<Vec<T>> {
    let json: Option<String> = row.get(column)?;
    Ok(json.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default())
}

fn read_words(row: &Row, column: &str) -> rusqlite::Result<Vec<OsString>> {
    let bytes: Vec<u8> = row.get(column)?;
    Ok(unpack(&bytes))
}

fn read_folder(row: &Row) -> rusqlite::Result<PathBuf> {
    Ok(OsString::from_vec(row.get("folder")?).into())
}

fn read_spec(row: &Row) -> rusqlite::Result<Spec> {
    Ok(Spec {
        kind: JobKind::from_name(row.get("kind")?),
        command: read_words(row, "command")?,
        marker: row.get("marker")?,
        columns: read_list(row, "columns")?,
        folder: read_folder(row)?,
    })
}

fn read_state(row: &Row, job_is_running: bool) -> rusqlite::Result<State> {
    let name: String = row.get("state")?;
    Ok(match State::from_name(&name) {
        // No task runs once the job's command has gone, whatever that command last wrote.
        State::Running if !job_is_running => State::Pending,
        state => state,
    })
}

fn read_task(row: &Row, job_is_running: bool) -> rusqlite::Result<Task> {
    let mut gpus = Vec::new();
    if let Some(server) = row.get("server")? {
        gpus.push(Gpu { server, index: row.get("gpu")?, name: row.get("gpu_name")? });
        gpus.extend(read_list(row, "further_gpus")?);
    }
    let stamp_json: Option<String> = row.get("stamp")?;
    Ok(Task {
        number: row.get("number")?,
        input: read_words(row, "input")?,
        state: read_state(row, job_is_running)?,
        attempts: row.get("attempts")?,
        gpus,
        started: row.get("started")?,
        seconds: row.get("seconds")?,
        exit_status: row.get("exit_status")?,
        error: row.get("error")?,
        stamp: stamp_json.and_then(|json| serde_json::from_str(&json).ok()),
    })
}
