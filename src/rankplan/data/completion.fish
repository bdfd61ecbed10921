# Completion of rankplan for fish: rankplan completion fish | source
function __rankplan
    set -l line (commandline -cp | string collect)
    set -l flag (commandline -ct | string match -r -- '^--[^=]*=')
    set -l typed (commandline -ct | string replace -r -- '^--[^=]*=' '')
    for answer in (rankplan completion fish --line "$line" 2>/dev/null)
        switch $answer
            case file
                string join \n -- "$flag"(__fish_complete_path "$typed")
            case dir
                string join \n -- "$flag"(__fish_complete_directories "$typed" '')
            case '*'
                string replace -- plain\t '' $answer
        end
    end
end
complete --command rankplan --erase
complete --command rankplan --no-files --arguments '(__rankplan)'
