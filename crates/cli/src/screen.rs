//! The whole terminal, for a live view. Dropping it puts the terminal back as it was.

use std::io::{self, IsTerminal, Read, Write};

/// The alternate screen, no cursor, and no wrapping: the terminal knows better than we how wide a character is.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

pub struct Screen {
    /// Absent if the input is not a terminal.
    keyboard: Option<libc::termios>,
}

fn set_keyboard(settings: &libc::termios) {
    // SAFETY: the call only reads `settings`.
    unsafe { libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, settings) };
}

fn write(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes())?;
    io::stdout().flush()
}

impl Screen {
    /// Whether standard output is a terminal that can be steered.
    pub fn is_available() -> bool {
        io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb")
    }

    /// Calls `on_key`, on another thread, with each byte that is typed. Ctrl-C is such a byte.
    pub fn open(mut on_key: impl FnMut(u8) + Send + 'static) -> io::Result<Screen> {
        // SAFETY: the structure is plain numbers, and the call writes only to it.
        let keyboard = unsafe {
            let mut settings = std::mem::zeroed();
            (libc::tcgetattr(libc::STDIN_FILENO, &mut settings) == 0).then_some(settings)
        };
        if let Some(mut settings) = keyboard {
            settings.c_lflag &= !(libc::ICANON | libc::ECHO | libc::ISIG);
            (settings.c_cc[libc::VMIN], settings.c_cc[libc::VTIME]) = (1, 0);
            set_keyboard(&settings);
            std::thread::spawn(move || io::stdin().lock().bytes().map_while(Result::ok).for_each(&mut on_key));
        }
        let screen = Screen { keyboard };
        write(ENTER).map(|()| screen)
    }

    /// Columns and rows.
    fn size() -> (usize, usize) {
        let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: this request writes one `winsize`.
        unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &mut size) };
        if size.ws_col == 0 || size.ws_row == 0 { (80, 24) } else { (size.ws_col.into(), size.ws_row.into()) }
    }

    /// Shows what fits of `lines`, which hold no control characters.
    pub fn draw(&self, lines: &[String]) -> io::Result<()> {
        let (columns, rows) = Screen::size();
        let mut shown: Vec<String> = lines.iter().take(rows).map(|line| line.chars().take(columns).collect()).collect();
        if lines.len() > rows {
            shown[rows - 1] = format!("and {} more lines", lines.len() - rows + 1);
        }
        shown.resize(rows, String::new());
        write(&format!("\x1b[H\x1b[K{}", shown.join("\r\n\x1b[K")))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write(LEAVE);
        self.keyboard.iter().for_each(set_keyboard);
    }
}
